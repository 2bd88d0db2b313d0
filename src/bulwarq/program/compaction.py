"""Turning a trace into a short listing.

Code that sets a thousand angles one by one records thousands of scalar calls. Calls that nothing reads
are dropped, and like calls at the same depth become one step, so a listing grows with the depth of
the arithmetic and not with the number of gates.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from bulwarq.circuits import Circuit
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.program.listing import CONSTANTS, FIRST_STEP, INPUT, Instruction, Listing, Operand, Part, Run
from bulwarq.program.operations import CIRCUIT, is_pointwise
from bulwarq.program.tracer import PLACE_BITS, Call, Tracer

_PLACE = (1 << PLACE_BITS) - 1
_NONE = torch.empty(0, dtype=torch.float64, device="cpu")


def compact(tracer: Tracer, result: Tensor) -> tuple[Listing, Tensor]:
    """Return the listing that computes the tags `result`, and its constants in float64."""
    calls = dict(enumerate(tracer.calls, FIRST_STEP))
    live = _live(calls, result)
    _narrow_to_zero(tracer, live, result)
    groups = _groups(live)
    moves = torch.zeros(FIRST_STEP + len(calls), dtype=torch.long)  # added to the tags of each old value
    for value, group in enumerate(groups, FIRST_STEP):
        offset = 0
        for old in group:
            moves[old] = ((value - old) << PLACE_BITS) + offset
            offset += live[old].size
    recorded = torch.cat([_NONE, *tracer.constants])
    constants = [_NONE]
    n_constants = 0
    operands: list[Operand] = []

    def add_operand(tags: Tensor, dtype: torch.dtype) -> int:
        nonlocal n_constants
        tags = tags + moves[tags >> PLACE_BITS]
        fixed = tags >> PLACE_BITS == CONSTANTS
        numbers = recorded[tags[fixed] & _PLACE]
        tags[fixed] = torch.arange(len(numbers)) + n_constants + (CONSTANTS << PLACE_BITS)
        constants.append(numbers)
        n_constants += len(numbers)
        operands.append(_operand(tags, dtype))
        return len(operands) - 1

    steps = []
    runs: dict[tuple[Circuit, Observables], int] = {}
    circuits = list(tracer.runs)
    for group in groups:
        members = [live[old] for old in group]
        first, options = members[0], members[0].options
        if first.operation == CIRCUIT:
            options = options | {"run": runs.setdefault(circuits[options["run"]], len(runs))}
        numbers = {
            name: add_operand(
                torch.cat([m.operands[name][0] for m in members]) if members[1:] else tags, dtype
            )
            for name, (tags, dtype) in first.operands.items()
        }
        size = sum(member.size for member in members)
        # Unchecked, since a model may run operations that no file may name.
        steps.append(
            Instruction.model_construct(
                operation=first.operation, operands=numbers, options=options, output=first.output, size=size
            )
        )
    last = add_operand(result.flatten(), torch.float64)
    listing = Listing.model_construct(
        n_inputs=tracer.n_inputs,
        weights=tuple((name, tuple(weight.shape)) for name, weight in tracer.weights.items()),
        n_constants=n_constants,
        operands=tuple(operands),
        steps=tuple(steps),
        runs=tuple(Run.of(*run) for run in runs),
        result=last,
    )
    return listing, torch.cat(constants)


def _values(tags: Tensor) -> set[int]:
    return set((tags.flatten() >> PLACE_BITS).unique_consecutive().tolist())


def _live(calls: dict[int, Call], result: Tensor) -> dict[int, Call]:
    wanted = _values(result)
    for value in reversed(calls):
        if value in wanted:
            wanted.update(*(_values(tags) for tags, _ in calls[value].operands.values()))
    return {value: call for value, call in calls.items() if value in wanted}


def _narrow_to_zero(tracer: Tracer, calls: dict[int, Call], result: Tensor) -> None:
    """Where only the first of a circuit's probabilities is read, as in a kernel, compute no other."""
    runs = list(tracer.runs)
    narrow = {}
    for value, call in calls.items():
        circuit, outcomes = runs[call.options["run"]] if call.operation == CIRCUIT else (None, None)
        if circuit is not None and isinstance(outcomes, Outcomes) and call.size == len(outcomes):
            narrow[value] = circuit, replace(outcomes, zero_only=True)
    for tags in (
        [result, *(tags for call in calls.values() for tags, _ in call.operands.values())] if narrow else ()
    ):
        for value in _values(tags[tags & _PLACE > 0]):
            narrow.pop(value, None)
    for value, run in narrow.items():
        options = calls[value].options | {"run": tracer.runs.setdefault(run, len(tracer.runs))}
        calls[value] = replace(calls[value], options=options, size=1)


def _groups(calls: dict[int, Call]) -> list[list[int]]:
    """Sort the calls, in running order, into groups that can each be one step."""
    depths: dict[int, int] = {}
    origins = {INPUT: frozenset([INPUT])}  # the input or the circuits that a value varies with
    groups: dict[Hashable, list[int]] = {}

    def origin(values: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*(origins.get(value, ()) for value in values))

    for value, call in calls.items():
        reads = {name: _values(tags) for name, (tags, _) in call.operands.items()}
        read = set().union(*reads.values())
        depths[value] = 1 + max((depths.get(source, 0) for source in read), default=0)
        origins[value] = frozenset([value]) if call.operation == CIRCUIT else origin(read)
        key: Hashable = value
        if call.operation == CIRCUIT or is_pointwise(call.operation):
            # Mixing x * w with w * x in one step would make it look like x * x.
            kinds = [(name, origin(reads[name]), _kind(t)) for name, (_, t) in call.operands.items()]
            key = (depths[value], call.operation, repr(call.options), call.output, *kinds)
        groups.setdefault(key, []).append(value)
    return sorted(groups.values(), key=lambda group: depths[group[0]])


def _kind(dtype: torch.dtype) -> Literal["bool", "long"] | None:
    return None if dtype.is_floating_point else "bool" if dtype == torch.bool else "long"


def _operand(tags: Tensor, dtype: torch.dtype) -> Operand:
    flat = tags.flatten()
    values, order = (flat >> PLACE_BITS).sort(stable=True)
    parts = []
    for value in values.unique_consecutive().tolist():
        places = flat[order[values == value]] & _PLACE
        if (places.diff() == 1).all():
            parts.append(Part(value=value, size=len(places), start=int(places[0])))
        else:
            parts.append(Part(value=value, size=len(places), picks=places.tolist()))
    back = () if (order.diff() == 1).all() else order.argsort().tolist()
    return Operand(parts=tuple(parts), order=tuple(back), shape=tuple(tags.shape), dtype=_kind(dtype))
