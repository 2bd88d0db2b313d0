"""A model brought in from another library."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from bulwarq.arguments.settings import Settings
from bulwarq.backends.base import Shots
from bulwarq.data import Dataset, Schema
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.libraries import is_estimator, source_of, write_back
from bulwarq.interop.state_inputs import check_only_prepared
from bulwarq.models.declaration import Declaration
from bulwarq.models.outputs import SIGNED_SCORE, Outputs
from bulwarq.models.probe import probe_outputs
from bulwarq.models.quantum import QuantumClassifier
from bulwarq.models.recipe import Recipe
from bulwarq.program.dependence import Dependences
from bulwarq.program.listing import FIRST_STEP, INPUT, Listing
from bulwarq.program.operations import CIRCUIT
from bulwarq.program.runner import Program


class Origin(Settings):
    """What an import remembers of its source."""

    source: str = "model"
    shots: Shots = None
    observables_chosen: bool = True
    support_checksum: float | None = None


class ImportedConfig(Listing):
    origin: Origin = Origin()


class ImportedHead(nn.Module):
    """What the program does with its circuits' results, which come side by side in running order."""

    def __init__(self, program: Program, sizes: dict[int, int], *, stands_alone: bool) -> None:
        super().__init__()
        # A bound method keeps the program, and so its weights, from being registered a second time.
        self._evaluate, self._result, self._sizes = program.evaluate, program.listing.result, sizes
        self.stands_alone = stands_alone

    def forward(self, expectations: Tensor) -> Tensor:
        if not self.stands_alone:
            raise UnsupportedError("This model's outputs need its input as well. Call the whole model.")
        parts = expectations.split(list(self._sizes.values()), -1)
        return self._evaluate(self._result, dict(zip(self._sizes, parts, strict=True)))


class Imported(QuantumClassifier):
    """The source's own outputs, from a recorded program around one or more circuits.

    `encoding` is read off the program's operations, never off sample points or a file. With several
    circuits, `circuit` is the last and `single_circuit` is False.
    """

    kind = "imported"
    Config = ImportedConfig

    def __init__(self, schema: Schema, config: ImportedConfig) -> None:
        n_outputs = math.prod(config.operands[config.result].shape)
        if (schema.n_features, schema.n_classes) != (config.n_inputs, max(2, n_outputs)):
            raise InputError(
                f"The model has {config.n_inputs} inputs and {n_outputs} output(s), which does not fit "
                f"{schema.n_features} features and {schema.n_classes} class names. It must return one score "
                "for each class, or a single score for two."
            )
        if schema.states:
            check_only_prepared(config)
        program = Program(config)
        runs = [(n, step) for n, step in enumerate(config.steps, FIRST_STEP) if step.operation == CIRCUIT]
        sizes, step = {number: step.size for number, step in runs}, runs[-1][1]
        run = int(step.options["run"])  # type: ignore[arg-type]
        dependences = Dependences(config)
        stands_alone = dependences.of(config.result).sources <= sizes.keys()
        super().__init__(
            schema,
            config,
            front=nn.Identity(),
            circuit=program.circuits[run],
            observables=config.runs[run].observables,
            head=ImportedHead(program, sizes, stands_alone=stands_alone),
        )
        self.program = program
        self.single_circuit = len(runs) == 1 and step.size == len(self.observables)
        self._angles, self._state = step.operands["angles"], step.operands.get("state")
        self._plain = self.single_circuit and stands_alone
        angles = dependences.of(self._angles)
        if self._plain and self._state is None:
            self.encoding = "other" if angles.curve else "affine"
        elif self._plain and self._state is not None and not angles.sources:
            self.encoding = "other" if dependences.of(self._state).curve else "amplitude"

    @cached_property
    def outputs(self) -> Outputs:  # type: ignore[override]
        """An import and its file state this. A file of format 1 does not, so it is found on first use."""
        if math.prod(self.config.operands[self.config.result].shape) == 1:  # a lone probability was widened
            return SIGNED_SCORE
        middle = torch.tensor(self.schema.ranges or [[0.5] * self.schema.n_features]).mean(0, keepdim=True)
        return probe_outputs(copy.deepcopy(self), middle.to(self.like))

    def declaration(self) -> Declaration:
        return replace(
            super().declaration(),
            settings={"source": self.config.origin.source},
            source=self.config.origin.source,
            source_shots=self.config.origin.shots,
            circuits=(self,) if self.single_circuit else (),
            check_classifier=self._check_observables_chosen,
        )

    @property
    def config(self) -> ImportedConfig:
        return self._shared["config"]  # type: ignore[no-any-return]

    @config.setter
    def config(self, config: ImportedConfig) -> None:
        self._shared["config"] = config

    def _check_observables_chosen(self) -> None:
        if not self.config.origin.observables_chosen:
            raise InputError(
                "This is a bare circuit, and Z on each qubit is only our default, which may not be how your "
                "classifier reads it. Import the classifier itself with import_model, or give observables=."
            )

    def note_training(self, data: Dataset, recipe: Recipe | None = None) -> None:
        """Training fits the weights to the observables, whoever chose those."""
        super().note_training(data, recipe)
        origin = self.config.origin.model_copy(update={"observables_chosen": True})
        self.config = self.config.model_copy(update={"origin": origin})

    def standalone_head(self) -> Callable[[Tensor], Tensor] | None:
        return super().standalone_head() if self.head.stands_alone else None

    def angles(self, features: Tensor) -> Tensor:
        if not self.single_circuit:
            raise UnsupportedError(
                "This model runs several circuits for each sample, and this step takes a model with one."
            )
        return self.program.evaluate(self._angles, {INPUT: features})

    def start(self, features: Tensor) -> Tensor | None:
        return None if self._state is None else self.program.evaluate(self._state, {INPUT: features})

    @cached_property
    def _input_slots(self) -> list[int]:
        # Not in the constructor, which must do no work in proportion to sizes that a file merely states.
        return Dependences(self.config).varying_elements(self._angles)

    def gradient_slots(self, features: Tensor) -> Sequence[int] | None:
        training = self.program.weight.requires_grad and self.config.n_weights
        return None if training or len(self._input_slots) == self.circuit.n_slots else self._input_slots

    def logits(self, rows: Tensor) -> Tensor:
        if self._plain:
            return super().logits(rows)
        return self.program.evaluate(self.config.result, {INPUT: rows}, self.backend)

    def source_weights(self) -> dict[str, Tensor]:
        """Return a copy of the current weights under the source's names, to take back after training."""
        sizes = [math.prod(shape) for _, shape in self.config.weights]
        pieces = zip(self.config.weights, self.program.weight.detach().split(sizes), strict=True)
        return {name: piece.reshape(shape).clone() for (name, shape), piece in pieces}

    def write_back(self, source: object) -> None:
        """Put the current weights into the model that was imported, or into a function's `weights` dict."""
        ours = self.config.origin.support_checksum
        theirs = source_of(source).support_checksum if ours is not None and is_estimator(source) else None
        if ours is not None and theirs is not None and not math.isclose(ours, theirs, abs_tol=1e-6):
            raise InputError(
                f"This {type(source).__name__} has other support vectors than the import, whose weights "
                "belong to its own. Give the model that was imported, or one fitted to the same rows."
            )
        write_back(self.source_weights(), source)
