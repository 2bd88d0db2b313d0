"""A straight-line tensor program for one sample, as plain data that a model file can hold.

Values are flat and numbered: the input, the weights, the constants, then each step's result. Reshaping,
slicing and joining cost no step, since an operand picks its elements straight from the values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from bulwarq.arguments.settings import Settings
from bulwarq.circuits import Circuit, Operation, Slot, check_observables
from bulwarq.circuits.outcomes import Outcomes, hashable
from bulwarq.errors import UnsupportedError
from bulwarq.program.operations import CIRCUIT, LINEAR, is_pointwise, is_storable, run_operation, short_name

INPUT, WEIGHTS, CONSTANTS, FIRST_STEP = range(4)

# Read and written for one sample. A short file could otherwise ask for any amount of memory.
MAX_NUMBERS = 2**25
_LONGEST_SIDE = 2**16  # of a kernel, a stride or padding

Numbers = tuple[NonNegativeInt, ...]


class Part(Settings):
    """Elements of one value: `picks`, or if there are none, `size` in a row from `start`."""

    value: NonNegativeInt
    size: NonNegativeInt
    start: NonNegativeInt = 0
    picks: Numbers = ()


class Operand(Settings):
    """Its parts joined, put in `order` if one is given, and shaped."""

    parts: tuple[Part, ...]
    order: Numbers = ()
    shape: Numbers
    dtype: Literal["bool", "long"] | None = None  # None is the model's precision


class Instruction(Settings):
    """One operation. `operands` maps argument names to operand numbers, and `options` holds the rest."""

    operation: Annotated[str, AfterValidator(short_name)]
    operands: dict[str, NonNegativeInt]
    options: dict[str, bool | int | float | str | tuple[int, ...] | None] = {}  # noqa: RUF012
    output: NonNegativeInt | None = None  # which of several results
    size: NonNegativeInt

    @model_validator(mode="wrap")
    @classmethod
    def _check_operation(cls, given: Any, build: Callable[[Any], Self]) -> Self:
        """Restrict steps that come as data. One that an import has just recorded may run anything."""
        step = build(given)
        if step is not given and not is_storable(step.operation, {*step.operands, *step.options}):
            raise ValueError(f"A model file may not hold the operation {step.operation!r:.60} in this form")
        return step


class Run(Settings):
    """A circuit and what is measured. In `gates`, an angle is a number, or a slot in a list of one."""

    n_qubits: Annotated[int, Field(ge=1, le=32)]
    gates: tuple[tuple[str, Numbers, tuple[float | tuple[NonNegativeInt], ...]], ...]
    observables: Outcomes | tuple[str, ...]

    @classmethod
    def of(cls, circuit: Circuit, observables: Sequence[str]) -> Self:
        gates = [
            (o.gate, o.qubits, tuple((a.index,) if isinstance(a, Slot) else a for a in o.angles))
            for o in circuit.operations
        ]
        return cls(n_qubits=circuit.n_qubits, gates=tuple(gates), observables=hashable(observables))

    def circuit(self) -> Circuit:
        operations = [
            Operation(gate, qubits, tuple(Slot(*a) if isinstance(a, tuple) else a for a in angles))
            for gate, qubits, angles in self.gates
        ]
        return Circuit(self.n_qubits, operations)


class Listing(Settings):
    """A whole program. A circuit step's option "run" numbers its entry in `runs`.

    The checks are for listings that come as data. An import builds its own without them.
    """

    n_inputs: NonNegativeInt
    weights: tuple[tuple[str, Numbers], ...]  # the source's name and shape for each
    n_constants: NonNegativeInt
    operands: tuple[Operand, ...]
    steps: tuple[Instruction, ...]
    runs: tuple[Run, ...]
    result: NonNegativeInt  # an operand

    @property
    def n_weights(self) -> int:
        return sum(math.prod(shape) for _, shape in self.weights)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        sizes = [self.n_inputs, self.n_weights, self.n_constants]
        for step in self.steps:
            for number in step.operands.values():
                self._check_operand(number, sizes)
            sizes.append(step.size)
        self._check_operand(self.result, sizes)
        named = {step.options.get("run") for step in self.steps if step.operation == CIRCUIT}
        if not self.runs or named != set(range(len(self.runs))):
            raise ValueError("The program's circuit steps must match its circuits, of which it needs one")
        for run in self.runs:
            check_observables(run.observables, run.n_qubits)
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        read = [self.result, *(number for step in self.steps for number in step.operands.values())]
        total = sum(math.prod(self.operands[number].shape) for number in read)
        total += self.n_inputs + sum(step.size for step in self.steps)
        if total > MAX_NUMBERS:
            raise ValueError(f"The program handles more than {MAX_NUMBERS:,} numbers for each sample")
        for number, step in enumerate(self.steps):
            try:
                fits = self._makes_its_size(step)
            except Exception:  # torch raises many types for arguments that do not fit
                fits = False
            if not fits:
                raise ValueError(f"Step {number} of the program does not fit its operands and size")
        return self

    def _makes_its_size(self, step: Instruction) -> bool:
        operands = {name: self.operands[number] for name, number in step.operands.items()}
        sizes = {name: math.prod(operand.shape) for name, operand in operands.items()}
        if step.operation == CIRCUIT:
            n_runs, rest = divmod(step.size, len(self.runs[int(step.options["run"])].observables))  # type: ignore[arg-type]
            return not rest and not any(size % n_runs for size in sizes.values())
        if is_pointwise(step.operation):
            terms: Any = step.options.get("p", 1)  # mvlgamma adds so many for each element
            return set(sizes.values()) == {step.size} and terms * step.size <= MAX_NUMBERS
        if step.operation == LINEAR:  # by hand, as the first call on the meta device loads much of torch
            (n_rows, n_in), (n_out, width) = operands["input"].shape, operands["weight"].shape
            return (width, step.size) == (n_in, n_rows * n_out) and sizes.get("bias", 1) <= step.size
        # These kernels trust what they are given: one for its statistics, the others for their loops.
        per_channel = {size for name, size in sizes.items() if name != "input"}
        if step.operation == "native_batch_norm" and per_channel - {operands["input"].shape[1]}:
            return False
        lists = [option for option in step.options.values() if isinstance(option, tuple)]
        if any(abs(number) > _LONGEST_SIDE for option in lists for number in option):
            return False
        # Tensors on the meta device have shapes and no memory.
        tensors = {
            name: torch.empty(0, device="meta").new_empty(o.shape, dtype=getattr(torch, o.dtype or "float"))
            for name, o in operands.items()
        }
        result = run_operation(step.operation, tensors | step.options)
        results = result if isinstance(result, tuple) else [result]
        return (
            max(map(torch.numel, results)) <= MAX_NUMBERS and results[step.output or 0].numel() == step.size
        )

    def _check_operand(self, number: int, sizes: list[int]) -> None:
        if number >= len(self.operands):
            raise ValueError(f"The program has no operand {number}")
        operand = self.operands[number]
        total = sum(part.size for part in operand.parts)
        inside = all(
            part.value < len(sizes)
            and len(part.picks) in (0, part.size)
            and max(part.picks, default=part.start + part.size - 1) < sizes[part.value]
            for part in operand.parts
        )
        ordered = not operand.order or sorted(operand.order) == list(range(len(operand.order)))
        if not (inside and ordered and total == math.prod(operand.shape) == (len(operand.order) or total)):
            raise ValueError(f"Operand {number} reads elements that no earlier step makes")

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Describe the program for a model file, or say why no file can hold it."""
        unknown = sorted({short_name(step.operation) for step in self.steps if not _fits_a_file(step)})
        if unknown:
            raise UnsupportedError(
                f"This model's classical part cannot be stored: no model file may hold {', '.join(unknown)} "
                "as it is used here. Keep the source model, and import it again when you need it."
            )
        if not self.n_inputs:
            raise UnsupportedError("A model without inputs cannot be stored. Keep its circuit with to_qasm.")
        return super().model_dump(**options)


def _fits_a_file(step: Instruction) -> bool:
    try:
        Instruction(**dict(step))
    except ValueError:
        return False
    return True
