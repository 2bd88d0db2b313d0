"""OpenQASM as other tools write it. Qiskit and PennyLane are live references, and the rest are matrices."""

from functools import reduce
from math import pi

import numpy as np
import pennylane as qml
import pytest
import torch
from qiskit import QuantumCircuit, qasm2, qasm3, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import GlobalPhaseGate
from qiskit.circuit.random import random_circuit
from qiskit.quantum_info import Operator, Statevector
from scipy.linalg import block_diag, expm, logm

import bulwarq as bq
from bulwarq.convert.qasm import classical, gates, version3
from bulwarq.convert.qasm.files import read_qasm
from bulwarq.errors import FileError, InputError, LimitError, UnsupportedError
from tests.interop.states import assert_equal_up_to_phase, assert_same_state

TWO = 'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[2];\n'
THREE = 'OPENQASM 3.0;\ninclude "stdgates.inc";\nqubit[2] q;\n'
BRAKET = "OPENQASM 3.0;\n#pragma braket result state_vector\nqubit[2] q;\n"
QUANTINUUM = TWO.replace("qelib1", "hqslib1")
ONE, X, Y, Z = np.eye(2), np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])


@pytest.fixture
def file(tmp_path):
    def file(text, name="circuit.qasm"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return file


def assert_matrix(circuit, wanted):
    """`wanted` has qubit 0 as its most significant bit."""
    ours = Operator(circuit).reverse_qargs().data
    assert_equal_up_to_phase(ours.ravel(), np.ravel(wanted))


def rotation(generator, angle):
    return expm(-0.5j * angle * generator)


def axis(angle):
    return np.cos(angle) * X + np.sin(angle) * Y


def specified_u(theta, phi, lam):
    t, p, la = np.exp(1j * np.array([theta, phi, lam]))
    return np.array([[1 + t, -1j * la * (1 - t)], [1j * p * (1 - t), p * la * (1 + t)]]) / 2


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("write", [qasm2.dumps, qasm3.dumps, lambda c: qasm3.dumps(c, includes=[])])
def test_random_circuits_from_qiskit(file, write, seed):
    source = random_circuit(4, 6, max_operands=3, seed=seed)
    assert_same_state(bq.from_qasm(file(write(source))), np.zeros((1, 0)), Statevector(source))


def test_a_transpiled_circuit_with_formulas_from_qiskit(file):
    a, b = Parameter("a"), Parameter("b")
    source = QuantumCircuit(3)
    source.reset(range(3))
    source.ry(a.arcsin() + b**2, 0)
    source.rx(abs(a - b) * b.exp() + (a**2) ** 0.5, 2)
    source.crx(a.arctan() / b, 0, 2)
    source = transpile(
        source, basis_gates=["rz", "sx", "cx"], coupling_map=[[0, 1], [1, 2]], seed_transpiler=0
    )
    text = qasm3.dumps(source)
    assert "$0" in text
    model = bq.from_qasm(file(text), inputs=["a", "b"])
    assert_same_state(model, [[-0.3, 0.8]], Statevector(source.assign_parameters([-0.3, 0.8])))


@pytest.mark.parametrize("write", [qasm2.dumps, qasm3.dumps])
def test_delays_and_global_phases_among_gates_that_qiskit_defines(file, write):
    source = QuantumCircuit(2)
    source.ry(0.3, 0)
    source.delay(10, 0)
    if write is qasm3.dumps:  # version 2 has no way to say it
        source.append(GlobalPhaseGate(0.2))
    source.ryy(0.5, 0, 1)
    source.ecr(0, 1)
    assert_same_state(bq.from_qasm(file(write(source))), np.zeros((1, 0)), Statevector(source))


def test_a_circuit_from_pennylane(file):
    @qml.qnode(qml.device("default.qubit", wires=3))
    def source():
        qml.StronglyEntanglingLayers(np.random.default_rng(0).normal(size=(2, 3, 3)), range(3))
        qml.GlobalPhase(0.2)
        qml.GlobalPhase(1e-7, wires=[0, 1])
        qml.IsingXY(0.4, [0, 2])
        qml.ctrl(qml.SX(1), [0, 2], [0, 1])
        return [qml.expval(qml.Z(qubit)) for qubit in range(3)]

    model = bq.from_qasm(file(qml.to_openqasm(source)()))
    np.testing.assert_allclose(model(torch.zeros(1, 0))[0], source(), atol=1e-10)


XX, YY, ZZ = (np.kron(pauli, pauli) for pauli in (X, Y, Z))
U = specified_u(0.3, 0.5, 0.9)
SWAP = np.eye(4)[[0, 2, 1, 3]]
MATRICES = {
    THREE + "ctrl @ U(0.3, 0.5, 0.9) q[0], q[1];": block_diag(ONE, U),
    "qubit[2] q; negctrl @ inv @ U(0.3, 0.5, 0.9) q[0], q[1];": block_diag(U.conj().T, ONE),
    THREE + "gate n a { U(π, 0, π) a; gphase(-π/2); } ctrl @ n q[0], q[1];": block_diag(ONE, X),
    THREE + "ctrl @ u3(0.3, 0.5, 0.9) q[0], q[1];": block_diag(ONE, U * np.exp(-0.85j)),
    THREE + "ctrl @ pow(0.3) @ U(0.3, 0.5, 0.9) q[0], q[1];": block_diag(ONE, expm(0.3 * logm(U))),
    THREE + "pow(-3) @ ctrl @ U(0.3, 0.5, 0.9) q[0], q[1];": block_diag(ONE, expm(-3 * logm(U))),
    THREE + "pow(0.5) @ swap q[0], q[1];": (np.eye(4) + SWAP) / 2 + 1j * (np.eye(4) - SWAP) / 2,
    THREE + "ctrl @ negctrl @ pow(0.5) @ gphase(0.4) q[0], q[1];": np.diag([1, 1, np.exp(0.2j), 1]),
    BRAKET + "ctrl @ U(0.3, 0.5, 0.9) q[0], q[1];": block_diag(ONE, U * np.exp(-0.15j)),
    BRAKET + "ctrl @ gpi(0.3) q[0], q[1];": block_diag(ONE, axis(0.3)),
    BRAKET + "gpi2(0.3) q[0]; prx(0.5, 0.2) q[1];": np.kron(
        rotation(axis(0.3), pi / 2), rotation(axis(0.2), 0.5)
    ),
    BRAKET + "ms(0.3, 0.5, 0.9) q[0], q[1];": rotation(np.kron(axis(0.3), axis(0.5)), 0.9),
    BRAKET + "xy(0.3) q[0], q[1];": rotation(XX + YY, -0.15),
    BRAKET + "pswap(0.3) q[0], q[1];": SWAP @ np.diag(np.exp([0, 0.3j, 0.3j, 0])),
    BRAKET + "ecr q[0], q[1];": (np.kron(X, ONE) - np.kron(Y, X)) / 2**0.5,
    BRAKET
    + "cphaseshift00(1) q[0], q[1]; cphaseshift01(2) q[0], q[1]; cphaseshift10(3) q[0], q[1];": np.diag(
        np.exp([1j, 2j, 3j, 0])
    ),
    BRAKET
    + "#pragma braket unitary([[1.0, 0, 0, 0], [0, 0, -1.0im, 0], [0, 1, 0, 0], [0, 0, 0, 0.6 + 0.8im]]) "
    "q[0], q[1]": np.diag([1, -1j, 1, 0.6 + 0.8j]) @ SWAP,
    "#pragma braket verbatim\nbox { cnot $0, $1; }": block_diag(ONE, X),
    QUANTINUUM + "U1q(0.3, 0.5) q[0]; Rz(0.9) q[1];": np.kron(rotation(axis(0.5), 0.3), rotation(Z, 0.9)),
    QUANTINUUM + "ZZ q[0], q[1]; RZZ(0.3) q[0], q[1];": rotation(ZZ, pi / 2 + 0.3),
    QUANTINUUM + "Rxxyyzz(0.3, 0.5, 0.9) q[0], q[1];": rotation(0.3 * XX + 0.5 * YY + 0.9 * ZZ, 1),
    TWO + "reset q; cs q[0], q[1]; u0(1e12) q; rzz(2 * 3^2) q[0], q[1];": rotation(ZZ, 18)
    @ np.diag([1, 1, 1, 1j]),
}


@pytest.mark.parametrize("text", MATRICES, ids=lambda text: text[-40:])
def test_matrices(file, text):
    assert_matrix(read_qasm(file(text)), MATRICES[text])


@pytest.mark.parametrize(
    ("library", "name"),
    [(library, name) for library in ("STDGATES", "BRAKET") for name in getattr(gates, library)],
)
def test_every_gate_under_two_controls(file, library, name):
    gate = getattr(gates, library)[name]
    values = [0.3, -1.1, 4.0, 0.7][: gate.n_angles]
    plain = QuantumCircuit(gate.n_qubits)
    for application in gate.build(*values):
        for part in gates.uncontrolled(application):
            plain.append(*part)
    matrix = Operator(plain).reverse_qargs().data
    one, names = np.eye(len(matrix)), [f"a{i}" for i in range(gate.n_angles)]
    text = (
        (THREE if library == "STDGATES" else BRAKET).replace("qubit[2] q;", "")
        + "".join(f"input float {name};" for name in names)
        + f"ctrl @ inv @ negctrl @ {name}({', '.join(names)}) "
        + ", ".join(f"${qubit}" for qubit in range(gate.n_qubits + 2))
    )
    circuit = read_qasm(file(text + ";")).assign_parameters(values)
    assert_matrix(circuit, block_diag(one, one, matrix.conj().T, one))


@pytest.mark.parametrize(
    ("program", "angles"),
    [
        ("const int n = 2; for uint i in [0:n - 1] { ry(a * (i + 1)) q[i]; }", [0.5, 1]),
        ("for int i in [5:-2:1] ry(i) q[0]; for float t in {0.1, 0.2} ry(t) q[1];", [9, 0.3]),
        (
            "int i = 0; while (true) { i += 1; if (i % 2 == 0) continue; if (i > 5) break; ry(i) q[0]; }",
            [9, 0],
        ),
        ("ry(sqrt(a) + a**3) q[0]; ry(log(euler) + arccos(a)) q[1];", [0.5**0.5 + 0.125, 1 + pi / 3]),
        ("ry(7 / 2) q[0]; ry(mod(7, 4) + floor(2.5) + int(1.9) + (1 << 2)) q[1];", [3, 10]),
        ("gate g(t, b) x { ry(t / 2 - b) x; } g(1, a * 4) q[0];", [-1.5, 0]),
        ("def f(float t, qubit[2] r) -> float { ry(t) r[0]; return 2 * t; } ry(f(a, q)) q[1];", [0.5, 1]),
        ("let r = q[-1:-1:0]; ry(1) r[0]; let s = r[{1}] ++ q[1:1]; ry(a) s; ry(1) q[0:-1];", [1.5, 2.5]),
        (
            "array[float, 2, 2] m = {{1, 2}, {3, 4}}; m[0, 1] = a; ry(m[0][1]) q[0]; ry(m[1, 0]) q[1];",
            [0.5, 3],
        ),
        ("const angle t = -pi / 2; ry(t / 3) q[0]; uint[2] n = 5; ry(n) q[1];", [pi / 2, 1]),
        ("gate g(t) x { ry(t) x; } pow(-3) @ g(a) q[0]; pow(a) @ ry(3) q[1];", [-1.5, 1.5]),
        (
            "reset q; barrier q; stretch s; delay[s] q; box[9ns] { ry(a) q; } bit[2] c = measure q;",
            [0.5, 0.5],
        ),
        ("array[float, 2] w = {1, 2}; for int i in [0:3] ry(w[i / 2] + int(i / 2)) q[i / 2];", [2, 6]),
        ("ry(1) q[0]; reset q[1]; measure q[0]; end; x q;", [1, 0]),
    ],
)
def test_programs(file, program, angles):
    model = bq.from_qasm(file(THREE + "input float a;" + program), inputs=["a"])
    state = reduce(np.kron, [rotation(Y, angle)[:, 0] for angle in angles[::-1]])
    assert_same_state(model, [[0.5]], Statevector(state))


def test_input_arrays_go_by_name_or_by_element(file, tmp_path):
    path = file(
        THREE + "input array[float[64], 2] x; input array[angle, 2, 3] w;"
        "for int i in [0:1] for int j in [0:sizeof(w, 1) - 2] { ry(x[i] * w[i, j]) q[i]; }"
    )
    w, x = np.arange(6.0).reshape(2, 3), torch.tensor([[0.1, 0.2]], dtype=torch.float64)
    wanted = np.cos([[0.1, 1.4]])
    bq.save(bq.from_qasm(path, inputs=["x"], weights={"w": w}), tmp_path / "model.bq")
    np.testing.assert_allclose(bq.load(tmp_path / "model.bq")(x).detach(), wanted)
    elements = {f"w[{i}][{j}]": value for (i, j), value in np.ndenumerate(w)}
    model = bq.from_qasm(path, inputs=["x[1]", "x[0]"], weights=elements)
    np.testing.assert_allclose(model(x.flip(1)).detach(), wanted)
    with pytest.raises(InputError, match=r"shape \(3, 2\)"):
        bq.from_qasm(path, inputs=["x"], weights={"w": w.T})


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (THREE + "x q;\nreset q[1];", UnsupportedError, "line 5: qubit 1 has a reset"),
        (THREE + "measure q;\nx q[1];", UnsupportedError, "line 5: it measures qubit 1"),
        (
            THREE + "bit c = 0; c = measure q[0];\nif (c) x q[1];",
            UnsupportedError,
            "line 5.*classical control",
        ),
        (THREE + "input float a;\nif (a > 0) x q;", UnsupportedError, "line 5: a depends on an input"),
        (THREE + "input float a;\npow(0.5) @ crx(a) q[0], q[1];", UnsupportedError, "line 5: the power 0.5"),
        (THREE + "for int i in [0:2]\nrx(i / 4) q;", UnsupportedError, "line 5.*divides two integers"),
        (THREE + "input int n;", UnsupportedError, "line 4: the input 'n'"),
        (BRAKET + "#pragma braket noise bit_flip(0.1) q[0]", UnsupportedError, "line 4.*bq.Noise"),
        ("bit[2] b; qubit[2] q; ctrl @ U(1, 2, 3) q[0], q[1];", UnsupportedError, "could mean either"),
        (THREE + "defcal x $0 {}", UnsupportedError, "line 4"),
        (THREE + "rx(2.0^2) q;", FileError, r"line 4.*\*\*"),
        (THREE + "rx(sqrt(-1)) q;", FileError, "line 4.*not a finite real"),
        (THREE + "rx(10**10**10) q;", FileError, "line 4.*64 bits"),
        (THREE + "rx q;", FileError, "line 4: 'rx' takes 1 angle"),
        (THREE + "cnot q[0], q[1];", FileError, "line 4.*'cnot' is not defined"),
        (THREE + "x $0;", FileError, "line 4.*mixed"),
        (THREE + "const int n = 1;\nn = 2;", FileError, "line 5.*cannot be changed"),
        (THREE + '/* two\nlines */ include "circuit.qasm";', FileError, "line 5: only stdgates.inc"),
        (TWO + "gphase(1)\n;\nfoo q;", FileError, "line 6.*'foo'"),
        (TWO + 'include "circuit.qasm";', FileError, "more than once"),
        (
            TWO + "gate g0 a {}" + "".join(f"gate g{i + 1} a {{ g{i} a; }}" for i in range(999)),
            LimitError,
            "nests",
        ),
        ("OPENQASM 3;", FileError, "no qubit"),
        (TWO + "creg c[4000000000];", LimitError, "4000000000 bits"),
        (THREE + "qubit[2**40] r;", LimitError, "line 4.*up to 32"),
        ("x $4000000000;", LimitError, "transpiled"),
        (THREE + "bit[2**40] c;", LimitError, "line 4"),
        (THREE + "input array[float, 99999, 99999] w;", LimitError, "line 4"),
        (THREE + "for int i in [0:2**63] { x q; }", LimitError, "line 4"),
        (THREE + "pow(10**9) @ h q;", LimitError, "line 4.*gates"),
        (THREE + "gate g a { g a; } g q;", LimitError, "line 4.*recursion"),
        (THREE + "def f() { f(); } f();", LimitError, "line 4.*recursion"),
        (
            THREE + "input float a; float t = a; while (true) t = sin(t) * cos(t);",
            LimitError,
            "line 4.*terms",
        ),
        (THREE + "x q;" * 200_001, LimitError, "200,000 gates"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_refusals(file, text, error, message):
    with pytest.raises(error, match=message):
        read_qasm(file(text))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("while (true) {}", "steps"),
        ("for int i in [1:30] for int j in [1:30] x q;", "gates"),
        ("qubit[8] r; ctrl(9) @ x q[0], r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], q[1];", "gates"),
    ],
)
def test_work_is_counted(file, monkeypatch, program, message):
    monkeypatch.setattr(version3, "MAX_GATES", 100)
    monkeypatch.setattr(classical, "MAX_STEPS", 1000)
    with pytest.raises(LimitError, match=f"line 4: the \\w+ \\w+ more than [\\d,]+ {message}"):
        read_qasm(file(THREE + program))


def test_version_2_includes_files_beside_it_within_the_limits(file):
    file("gate cs a, b { cx a, b; }", "own.inc")
    assert_matrix(read_qasm(file(TWO + 'include "own.inc"; cs q[0], q[1];')), block_diag(ONE, X))
    file("qreg r[4000000000];", "own.inc")
    with pytest.raises(LimitError, match="4000000002 qubits"):
        read_qasm(file(TWO + 'include "own.inc";'))
