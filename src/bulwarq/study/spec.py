"""Reading a study file, and finding all of its mistakes before anything runs."""

# ruff: noqa: RUF012  # pydantic copies mutable defaults

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from bulwarq.arguments.settings import Settings, problems
from bulwarq.data.names import Key
from bulwarq.defenses.catalogue import DEFENSES, defense_named
from bulwarq.errors import FileError, InputError, LimitError
from bulwarq.kinds import KINDS, trainable_kinds
from bulwarq.models.recipe import Schedule
from bulwarq.results.study import Cell
from bulwarq.study.measures import UNDER_A_THREAT, measure_names
from bulwarq.threats import Linf

MAX_BYTES = 2**20

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Norm = Literal["linf", "l2", "infidelity"]


def _known(word: object, names: Iterable[str], what: str) -> None:
    """Raise unless `word` is one of `names`, suggesting the nearest."""
    choices = list(names)
    if word not in choices:
        nearest = difflib.get_close_matches(str(word), choices, 1, 0)
        advice = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise ValueError(
            f"there is no {what} {word!r:.60}. {advice}The choices are: {', '.join(choices) or 'none'}"
        )


def _check_types(options: dict[str, Any], rules: dict[str, Any]) -> None:
    for key, value in options.items():
        try:
            TypeAdapter(rules[key]).validate_python(value, strict=True)
        except ValidationError as error:
            raise ValueError(f"{key} is {value!r:.60}: {error.errors()[0]['msg'].lower()}") from None


class _Table(Settings):
    """A table of the file. Keys beyond its fields are gathered in `options`, if it has that field."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def open_keys(cls, table: dict[str, Any]) -> list[str]:
        return []

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        fields, others = [name for name in cls.model_fields if name != "options"], cls.open_keys(table)
        for key in table:
            _known(key, fields + others, "key")
        options = {key: value for key, value in table.items() if key in others}
        return {key: table[key] for key in table if key not in others} | (
            {"options": options} if options else {}
        )


class DataSpec(_Table):
    """The arguments of `load_data`, and how many rows to use."""

    source: str
    label: Key | None = None
    ignore: list[Key] = []
    keep: list[Key] = []
    classes: list[Key] | None = None
    fixed: list[Key] = []
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    states: bool = False
    image_size: PositiveInt | None = None
    seed: Seed = 0
    stratify: bool = True
    train_rows: PositiveInt | None = None
    test_rows: PositiveInt | None = None


class PgdSpec(_Table):
    steps: PositiveInt
    step_size: PositiveFloat | None = None


class ThreatSpec(_Table):
    """`eps` is a fraction of each feature's span, or on states an infidelity, as on the command line."""

    eps: NonNegativeFloat
    norm: Norm = "linf"
    clip: bool = True
    pgd: PgdSpec | None = None


class DefenseSpec(_Table):
    """A defence's kind, the threat that it trains against, and its own arguments."""

    kind: str
    eps: NonNegativeFloat = 0.1
    norm: Norm = "linf"
    options: dict[str, Any] = {}

    @classmethod
    def open_keys(cls, table: dict[str, Any]) -> list[str]:
        _known(table["kind"], ["none", *DEFENSES], "kind of defence")
        if table["kind"] in ("none", "lipschitz") and table.keys() & {"eps", "norm"}:
            raise ValueError(f"{table['kind']} trains against no threat, so it takes no eps or norm")
        fields = dataclasses.fields(DEFENSES[table["kind"]]) if table["kind"] != "none" else ()  # type: ignore[arg-type]
        return [field.name for field in fields if field.name not in ("threat", "sigma", "scale")]

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.kind != "none":
            _check_types(self.options, get_type_hints(DEFENSES[self.kind]))
            defense_named(self.kind, Linf(self.eps), **self.options)
        return self


class ModelSpec(_Table):
    """A model's kind, its own arguments and those of its training, and what is done with it."""

    kind: str
    shots: PositiveInt | None = None
    defenses: Annotated[list[str], Field(min_length=1)] | None = None
    data: Annotated[list[str], Field(min_length=1)] | None = None
    seeds: Annotated[list[Seed], Field(min_length=1)] | None = None
    options: dict[str, Any] = {}

    @classmethod
    def open_keys(cls, table: dict[str, Any]) -> list[str]:
        _known(table["kind"], trainable_kinds(), "kind of model")
        kind = KINDS[table["kind"]]
        return [*kind.build_settings, *kind.fit_settings]

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        kind = KINDS[self.kind]
        _check_types(self.options, kind.build_settings | kind.fit_settings)
        if self.shots and not kind.runs_circuits:
            raise ValueError(f"a {self.kind} model has no circuit, so it takes no shots")
        return self


class StudySpec(_Table):
    """A whole study file."""

    seeds: Annotated[list[Seed], Field(min_length=1)] = [0]
    measure: list[str] = ["robustness"]
    theft_draws: Annotated[NonNegativeInt, Field(ge=2, le=100)] = 20
    data: Annotated[dict[str, DataSpec], Field(min_length=1)]
    models: Annotated[dict[str, ModelSpec], Field(min_length=1)]
    defenses: Annotated[dict[str, DefenseSpec], Field(min_length=1)]
    threats: dict[str, ThreatSpec] = {}

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for measure in self.measure:
            _known(measure, measure_names(), "measure")
        variants: set[str] = set()
        for name, model in self.models.items():
            for data in model.data or ():
                _known(data, self.data, "data set")
            for seed in model.seeds or ():
                _known(str(seed), map(str, self.seeds), "seed")
            chosen = dict.fromkeys(model.defenses or self.defenses)
            for defense in chosen:
                _known(defense, self.defenses, "defence")
                if (variant := Cell("", name, defense, "", 0).variant) in variants:
                    raise ValueError(f"two rows of the report would be called {variant!r}. Rename a model")
                variants.add(variant)
            unused = [key for key in model.options if key in Schedule.model_fields]
            if KINDS[model.kind].sealed and unused and all(self.defenses[d].kind == "none" for d in chosen):
                raise ValueError(f"models.{name} is sealed and has no defence, so it takes no {unused[0]}")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed stands twice, which would narrow the intervals falsely")
        if "" in self.threats:
            raise ValueError("a threat needs a name")
        if bool(self.threats) != bool(set(UNDER_A_THREAT) & set(self.measure)):
            raise ValueError(
                "robustness, proof and transfer need a threat, such as [threats.small] with eps = 0.1, "
                "and a threat needs one of them in measure"
            )
        return self


def read_spec(path: Path) -> StudySpec:
    """Return the checked contents of a study file."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LimitError(f"{path} is larger than a study file may be, {MAX_BYTES // 2**20} MiB.")
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
    table.setdefault("defenses", {"none": {}})
    for section, key in ("data", "source"), ("models", "kind"), ("defenses", "kind"):
        entries = table.get(section)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            if isinstance(entry, dict):
                entry.setdefault(key, name)  # so [models.convnet] needs no more
    try:
        return StudySpec.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{path}: {problems(error)}") from None
