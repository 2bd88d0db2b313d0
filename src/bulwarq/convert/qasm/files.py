"""OpenQASM files as Qiskit's circuits, and back."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bulwarq.arguments import as_path
from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.tensors import as_tensor
from bulwarq.convert.from_qiskit import MAX_GATES
from bulwarq.errors import FileError, InputError, LimitError, UnsupportedError
from bulwarq.output.files import PathLike

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit, qasm3

    from bulwarq.convert.qasm.version2 import INCLUDE, LIBRARIES, read_version2, without
    from bulwarq.convert.qasm.version3 import read_version3

_STRINGS_AND_COMMENTS = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|(\Z))', re.DOTALL)
_VERSION_2 = re.compile(r'OPENQASM\s+2|include\s*"(?:qelib1|hqslib1)\.inc"')
# Qiskit writes its GlobalPhaseGate as a gate on no qubits, which neither grammar allows.
_QISKITS_PHASE = r"\bgate global_phase\w*\(\w+\)\s*\{\s*\}|(?m:^)[ \t]*global_phase\w*\([^;]*\) ;"
_NO_GATE = re.compile(
    r"\b(?:OPENQASM|include|input|qubit|bit|[qc]reg|measure|reset|barrier|delay|id|gphase)\b"
)


def read_qasm(path: PathLike) -> QuantumCircuit:
    """Read a file of either version. An element of an input array is a parameter named like `w[0][1]`."""
    path = as_path(path)
    code = _code(path)
    if not code.strip():
        raise FileError(f"{path} holds no OpenQASM statement. Give a file with a circuit in it.")
    if code.count(";") - len(_NO_GATE.findall(code)) > MAX_GATES:  # before the slow parser starts
        raise LimitError(f"{path} has more than {MAX_GATES:,} gates, which is the most an import takes.")
    code = without(_QISKITS_PHASE, code)
    version = 2 if _VERSION_2.search(code) and not re.search(r"OPENQASM\s+3", code) else 3
    try:
        if version == 3:
            circuit = read_version3(code)
        else:
            circuit = read_version2(
                code, "\n".join(_included(code, path.parent, {path.resolve()})), path.parent
            )
    except (FileError, LimitError, UnsupportedError) as error:
        raise type(error)(f"Cannot read {path} as OpenQASM {version}: {error}") from error
    if not circuit.num_qubits:
        raise FileError(f"{path} has no qubit. Give a file with a circuit in it.")
    return circuit


def by_element(
    circuit: QuantumCircuit, inputs: Any, weights: Any
) -> tuple[list[Any] | None, Mapping[str, Any] | None]:
    """Replace the name of each input array with the names of its elements, in row-major order."""
    arrays = circuit.metadata.get("arrays")
    if arrays and isinstance(inputs, Iterable):
        names = [inputs] if isinstance(inputs, str) else inputs
        inputs = [element for name in names for element in np.ravel(arrays.get(name, name)).tolist()]
    if arrays and isinstance(weights, Mapping):
        weights = dict(weights)
        for name in [name for name in weights if name in arrays]:
            values, elements = as_tensor(weights.pop(name), f"weights[{name!r}]"), np.array(arrays[name])
            if values.shape != elements.shape:
                raise InputError(
                    f"weights[{name!r}] has shape {tuple(values.shape)}, and the file declares "
                    f"{elements.shape}. Give one value per element."
                )
            if twice := weights.keys() & set(elements.flat):
                raise InputError(f"weights holds both {name!r} and {min(twice)}. Give each value once.")
            weights.update(zip(elements.ravel().tolist(), values.flatten().tolist(), strict=True))
    return inputs, weights


def qasm_text(circuit: QuantumCircuit) -> str:
    """Write OpenQASM 3 with every digit kept. By default Qiskit rounds angles near a fraction of pi."""
    return str(qasm3.dumps(circuit, disable_constants=True))


def _code(path: Path) -> str:
    """Return a file's text without its comments, and with every line in its place."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise FileError(
            f"Cannot read {str(path)!r:.200}: {error.strerror}. Give an OpenQASM file's path."
        ) from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error

    def blanked(found: re.Match[str]) -> str:
        is_unclosed = found[2] is not None  # left for the parser to report
        return found[0] if found[1] or is_unclosed else " " + "\n" * found[0].count("\n")

    return _STRINGS_AND_COMMENTS.sub(blanked, text)


def _included(code: str, folder: Path, seen: set[Path]) -> list[str]:
    """Return the code of the files that Qiskit's parser will open, so that the limits cover them too."""
    parts = []
    for name in INCLUDE.findall(code):
        if name not in LIBRARIES and (path := folder / name).is_file():
            if path.resolve() in seen:
                raise FileError(f"{name!r} is included more than once. Include each file once.")
            seen.add(path.resolve())
            parts += [part := _code(path), *_included(part, folder, seen)]
    return parts
