"""Inputs as the start amplitudes of a circuit.

A state has no length and no sign, so x, 2x and -x would be the same input. Where ordinary features leave
an amplitude spare, the first spare one holds the constant `padding`, which tells them apart.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.arguments.states import NORM_TOLERANCE
from bulwarq.data import Dataset, Schema
from bulwarq.engine.memory import check_memory
from bulwarq.errors import InputError, option
from bulwarq.models.layers import Scaling, is_table


class AmplitudeLayout(NamedTuple):
    front: nn.Module
    n_qubits: int
    padding: float


def amplitude_front(schema: Schema, n_qubits: int) -> nn.Module:
    """Return a front that changes nothing until it is fitted, if the inputs suit so many qubits."""
    needed = qubits_for(schema.n_features)
    if schema.states and n_qubits != needed:
        raise InputError(
            f"The inputs are states of {needed} qubits, so the circuit must have {needed}, not {n_qubits}. "
            f"Leave out {option('n_qubits')}."
        )
    if n_qubits < needed:
        raise InputError(
            f"n_qubits is {n_qubits}, but {schema.n_features} features need at least {needed} qubits as "
            "amplitudes."
        )
    return nn.Identity() if schema.states else Scaling(schema.n_features)


def amplitude_layout(data: Dataset, n_qubits: int | None, *, at_least: int) -> AmplitudeLayout:
    """Fit the encoding to the training rows. States and other unit vectors are left as they are.

    Images whose pixels fill the state are only scaled. A table gets a spare amplitude, and so do images of
    which one is blank. Unless `n_qubits` is given, both get `at_least` so many qubits.
    """
    schema, rows = data.schema, data.x_train.flatten(1)
    n_features, table = schema.n_features, is_table(schema)
    if schema.states or (n_features > 1 and ((rows.norm(dim=1) - 1).abs() <= NORM_TOLERANCE).all()):
        n_qubits = n_qubits or qubits_for(n_features)
        return AmplitudeLayout(amplitude_front(schema, n_qubits), n_qubits, 0.0)
    front = Scaling(n_features)
    front.fit(data)
    blank = torch.nonzero((front(rows) == 0).all(1))
    n_qubits = n_qubits or max(qubits_for(n_features + (table or len(blank) > 0)), at_least)
    if len(blank) and n_features == 2**n_qubits:
        raise InputError(
            f"Training row {int(blank[0])} has only zero amplitudes, so it is no quantum state. "
            f"Remove it, or make room for a constant amplitude with n_qubits={n_qubits + 1}."
        )
    return AmplitudeLayout(front, n_qubits, n_features**0.5 if table else 1.0)


def padded(features: Tensor, n_qubits: int, padding: float) -> Tensor:
    """Fill up the 2^n amplitudes with `padding` and then zeros."""
    spare = 2**n_qubits - features.shape[1]
    if not spare:
        return features
    check_memory(n_qubits, len(features), features)
    return F.pad(F.pad(features, (0, 1), value=padding), (0, spare - 1))


def qubits_for(n_values: int) -> int:
    """Return the fewest qubits that have so many amplitudes, or outcomes."""
    return (n_values - 1).bit_length()
