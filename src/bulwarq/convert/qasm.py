"""OpenQASM 2 and 3 files, parsed and written by Qiskit."""

import re

from bulwarq.arguments import as_path
from bulwarq.arguments.extras import needs_extra
from bulwarq.convert.from_qiskit import MAX_QUBITS
from bulwarq.errors import FileError, LimitError
from bulwarq.output.files import PathLike

with needs_extra("qiskit"):
    import qiskit_qasm3_import
    from qiskit import QuantumCircuit, qasm2, qasm3

_COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VERSION_2 = re.compile(r'OPENQASM\s+2|include\s+"qelib1\.inc"')
_REGISTERS = re.compile(r"\b(?:qreg\s+\w+|qubit)\s*\[\s*(\d{1,30})\s*\]")
_DEFINED = re.compile(r"\b(?:gate|opaque)\s+(\w+)")


def read_qasm(path: PathLike) -> QuantumCircuit:
    """Parse a file of either version."""
    path = as_path(path)
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise FileError(
            f"Cannot read {str(path)!r:.200}: {error.strerror}. Give an OpenQASM file's path."
        ) from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    code = _COMMENTS.sub("", text)
    n_qubits = sum(map(int, _REGISTERS.findall(code)))
    if n_qubits > MAX_QUBITS:  # before the parser makes an object for each
        raise LimitError(f"{path} declares {n_qubits} qubits, and an import takes up to {MAX_QUBITS}.")
    if not code.strip():
        raise FileError(f"{path} holds no OpenQASM statement. Give a file with a circuit in it.")
    version = 2 if _VERSION_2.search(code) and not re.search(r"OPENQASM\s+3", code) else 3
    try:
        if version == 3:
            return qiskit_qasm3_import.parse(text)
        # Files use gates that Qiskit added to qelib1.inc, such as sx. A file's own definition comes first.
        defined = set(_DEFINED.findall(code))
        added = [
            gate for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS if gate.builtin and gate.name not in defined
        ]
        return qasm2.loads(text, include_path=[path.parent], custom_instructions=added)
    except Exception as error:  # the parsers let IndexError, ZeroDivisionError and others through
        raise FileError(f"Cannot read {path} as OpenQASM {version}: {_reason(error)}") from error


def qasm_text(circuit: QuantumCircuit) -> str:
    """Write OpenQASM 3 with every digit kept. By default Qiskit rounds angles near a fraction of pi."""
    return str(qasm3.dumps(circuit, disable_constants=True))


def _reason(error: Exception) -> str:
    """The OpenQASM 3 parser raises a bare error, and leaves the place of the fault in its cause."""
    token = getattr(next(iter(getattr(error.__cause__, "args", ())), None), "offendingToken", None)
    if token is not None:
        return f"line {token.line} has a syntax error at {token.text!r:.40}."
    return str(getattr(error, "message", error))
