"""What an attack did to a state, in quantities that can be measured and so ignore its global phase."""

import itertools
from functools import reduce

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.report.figures import BLUE, GOLD, GREY, RED, styled

_PAULIS = {"X": np.array([[0, 1], [1, 0]]), "Y": np.array([[0, -1j], [1j, 0]]), "Z": np.diag([1, -1])}
_OUTCOMES = 5

State = NDArray[np.complex128]


def along_chain(state: State, letters: str) -> NDArray[np.float64]:
    """Return the expectation of a Pauli string on each run of neighbouring qubits, from qubit 0 on."""
    pauli = reduce(np.kron, [_PAULIS[letter] for letter in letters])
    n_runs = len(state).bit_length() - len(letters)
    windows = (state.reshape(2**first, len(pauli), -1) for first in range(n_runs))
    return np.array([np.vdot(window, pauli @ window).real for window in windows])


def fidelity(original: Tensor, attacked: Tensor) -> float:
    return float(abs(np.vdot(_state(original), _state(attacked))) ** 2)


def change_figure(original: Tensor, attacked: Tensor) -> Figure:
    """Draw each qubit's expectations, neighbours' correlations, and the probabilities that moved most."""
    before, after = _state(original), _state(attacked)
    with styled():
        figure = Figure((9, 2.3), layout="constrained")
        qubits, neighbours, outcomes = figure.subplots(1, 3)
        _draw_chain(qubits, before, after, ["X", "Z", "Y"], "Expectation")
        if len(before) > 2:
            _draw_chain(neighbours, before, after, ["XX", "ZZ", _most_moved(before, after)], "Correlation")
        else:
            neighbours.set_axis_off()
        _draw_outcomes(outcomes, before, after)
    return figure


def _state(row: Tensor) -> State:
    state = row.numpy(force=True).astype(np.complex128)
    return state / np.linalg.norm(state)


def _most_moved(before: State, after: State) -> str:
    """Return the string on two or three neighbours, other than XX and ZZ, that changed most anywhere."""
    lengths = (2, 3) if len(before) > 4 else (2,)
    strings = ("".join(letters) for n in lengths for letters in itertools.product(_PAULIS, repeat=n))
    return max(
        (string for string in strings if string not in ("XX", "ZZ")),
        key=lambda string: abs(along_chain(after, string) - along_chain(before, string)).max().round(4),
    )


def _draw_chain(axes: Axes, before: State, after: State, strings: list[str], quantity: str) -> None:
    n_qubits = len(before).bit_length() - 1
    for string, colour, marker in zip(strings, (RED, BLUE, GOLD), "so^", strict=True):
        old, new = along_chain(before, string), along_chain(after, string)
        middles = np.arange(len(old)) + (len(string) - 1) / 2
        axes.plot(middles, old, color=colour, marker=marker, mfc="none", mew=0.7, lw=0.7, ls=(0, (3, 2)))
        axes.plot(middles, new, color=colour, marker=marker, ms=3.5, lw=1.2, label=string)
    axes.set(xlabel="Qubit", ylabel=quantity, xlim=(-0.4, n_qubits - 0.6))
    axes.set_xticks(range(0, n_qubits, 1 + n_qubits // 13))
    axes.yaxis.set_major_formatter(lambda value, _: f"{round(value, 9) + 0:g}")
    axes.grid(axis="y")
    axes.legend(loc=(0, 1.03), ncols=3, borderpad=0, columnspacing=1.2, handlelength=1.5)


def _draw_outcomes(axes: Axes, before: State, after: State) -> None:
    old, new = abs(before) ** 2, abs(after) ** 2
    moved = np.argsort(-abs(new - old).round(6), kind="stable")[:_OUTCOMES]
    places, n_qubits = np.arange(len(moved)), len(old).bit_length() - 1
    axes.barh(places - 0.19, old[moved], 0.34, color="white", edgecolor=GREY, lw=0.7, label="Original")
    axes.barh(places + 0.19, new[moved], 0.34, color=GREY, label="Attacked")
    axes.set_yticks(places, [f"|{outcome:0{n_qubits}b}⟩" for outcome in moved], family="monospace", size=8)
    axes.set_xlabel("Probability")
    axes.invert_yaxis()
    axes.legend(loc=(0, 1.03), ncols=2, borderpad=0, columnspacing=1.2, handlelength=1)
