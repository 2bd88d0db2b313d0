"""Checking typed-in and stored settings, with all problems reported at once."""

from functools import cache
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from bulwarq.errors import InputError

M = TypeVar("M", bound=BaseModel)

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def validated(model: type[M], /, **values: Any) -> M:
    """Return `model(**values)`, or raise one `InputError` that lists what is wrong."""
    try:
        return model(**values)
    except ValidationError as error:
        raise InputError(problems(error)) from None


def settle(options: object) -> None:
    """Check the fields of a frozen dataclass that are `Annotated` with a rule, and keep them in its types."""
    cls: type = type(options)
    rules = _rules_of(cls)
    vars(options).update(validated(rules, **{name: vars(options)[name] for name in rules.model_fields}))


@cache
def _rules_of(cls: type) -> type[Settings]:
    hints = get_type_hints(cls, include_extras=True)
    ruled: dict[str, Any] = {
        name: (hint, ...) for name, hint in hints.items() if get_origin(hint) is Annotated
    }
    return create_model(cls.__name__, __base__=Settings, **ruled)


def problems(error: ValidationError) -> str:
    """Put a validation error in plain sentences."""
    sentences = []
    for problem in error.errors():
        place, rule = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        rule, value = rule[0].lower() + rule[1:].removesuffix("."), problem["input"]
        if problem["type"] == "missing":
            sentences.append(f"{place} is missing.")
        elif not place:
            sentences.append(f"{rule[0].upper()}{rule[1:]}.")
        else:
            sentences.append(
                f"In {place}, {rule}." if isinstance(value, dict) else f"{place} is {value!r:.60}: {rule}."
            )
    return " ".join(sentences)
