"""NumPy code on traced tensors, against NumPy itself."""

import numpy as np
import pennylane as qml
import pytest
import scipy.special
import torch
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.numpy.functions import FUNCTIONS, UFUNCS
from bulwarq.interop.numpy.tracing import run_numpy

RANDOM = np.random.default_rng(0)
A, B = RANDOM.uniform(0.1, 0.9, (2, 3, 3))


def assert_same(function, *arrays):
    found = run_numpy(function, *map(torch.tensor, arrays))
    assert isinstance(found, torch.Tensor)
    np.testing.assert_allclose(found, function(*(array.copy() for array in arrays)), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", UFUNCS)
def test_every_ufunc(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    arrays = [A > 0.5, B > 0.5] if name.startswith(("bitwise", "invert")) else [A + (name == "arccosh"), B]
    assert_same(ufunc, *arrays[: ufunc.nin])


@pytest.mark.parametrize("name", sorted({*FUNCTIONS} - {"clip"}))
def test_every_function(name):
    assert_same(getattr(np, name, None) or getattr(np.linalg, name), *[A, B, -A][: FUNCTIONS[name][0]])


def filled(np, a):
    out, total = np.zeros((2, 4)), np.array([1.0, 2, 3])
    first = a[0, 0]
    first += 1
    a[0, 0] = 7
    out[0][1:] = a[1]
    out[1, ::-2] += a[:2, 0]
    out.T[0] = first
    total += a[2]
    return np.concatenate([out.ravel(), total])


EXPRESSIONS = [
    filled,
    lambda np, a: (
        np.average(a, 0, [1, 2, 4]) + np.average(a, axis=-1, weights=a[0]) + np.average(a, weights=B)
    ),
    lambda np, a: np.ascontiguousarray(a) - np.full_like(a, 2) * np.full_like(a, a[0, 1]),
    lambda np, a: np.array([[a[0, 1], 2], [-a[1, 1] / 2, a.size]]),
    lambda np, a: np.array([0.5, 2, 1]) * a @ np.linspace(0, 1, 3) + np.ones(3),
    lambda np, a: np.hstack([a[::-1, 0], [1, 2], a[[2, 0], [1, 1]]]),
    lambda np, a: np.stack([np.roll(a, 1, axis=0), np.flip(a)], axis=-1).reshape(-1, 2).T,
    lambda np, a: np.pad(a, ((0, 1), (2, 0))) + np.pad(a, ((1, 0), (1, 1)), "wrap"),
    lambda np, a: a.std(axis=0) + a.var(1, ddof=1) + a.max(axis=1) + a.mean(keepdims=True),
    lambda np, a: np.linalg.norm(a, axis=1) + np.linalg.norm(a[0], 1) + np.sum([a[0], a[1]], axis=0),
    lambda np, a: np.einsum("ij,j", a, [1, 2, 3]) + a.repeat(2)[:3] + np.append(a[0, :2], 1),
    lambda np, a: np.where(a > 0.5, a, 0) + np.clip(a, 0.3, None) + (a * 4).astype(int) / 3,
    lambda np, a: np.asarray([value**2 for row in a.tolist() for value in row]),
]


@pytest.mark.parametrize("library", [np, qml.numpy])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions_alone_and_in_a_saved_import(expression, library, tmp_path):
    def front(a):
        return expression(library, a)

    found = run_numpy(front, torch.tensor(A))
    np.testing.assert_allclose(found, expression(np, A.copy()), atol=1e-12)
    if library is np:

        @qml.qnode(qml.device("default.qubit"))
        def circuit(x):
            for i, angle in enumerate(front(x.reshape(3, 3)).flatten()):
                qml.Rot(0.3 * i, angle, 1.0, 0)
            return qml.expval(qml.Z(0))

        bq.save(bq.from_pennylane(circuit, A.flatten()), tmp_path / "model")
        assert bq.load(tmp_path / "model")(B.reshape(1, 9)).item() == pytest.approx(circuit(B.flatten()))


@qml.qnode(qml.device("default.qubit"))
def pair(angles):
    qml.AngleEmbedding(angles, [0, 1], rotation="Y")
    qml.CNOT([0, 1])
    return [qml.expval(qml.Z(0)), qml.expval(qml.Z(1))]


def test_a_buffer_of_circuit_results_keeps_a_model_affine():
    def classifier(w, x):
        out = np.zeros((2, 2))
        for i in range(2):
            out[i] = A[:2, :2] @ pair([np.pi * x[i], x[i + 1]]) + np.sum(pair(x[i : i + 2]))
        return np.dot(w, out.flatten())

    w = RANDOM.normal(size=(2, 4))
    model = bq.from_pennylane(classifier, A, weights={"w": w})
    assert_close(model(B).detach().numpy(), np.array([classifier(w, row) for row in B]))
    assert bq.certify(model, B, model(B).argmax(1), bq.Linf(1e-6)).certified_accuracy == 1


@pytest.mark.parametrize("front", [lambda x: x.std() * x[:2], lambda x: qml.math.sin(x)[:2]])
def test_the_weights_say_whether_code_that_suits_both_is_numpy_or_torch(front):
    def classifier(w, x):
        return pair(front(x) * w)

    for kind in (np.array, torch.tensor):
        model = bq.from_pennylane(classifier, A, weights={"w": kind(A[0, :2])})
        wanted = [*map(float, classifier(kind(A[0, :2]), kind(B[0])))]
        assert model(B)[0].tolist() == pytest.approx(wanted)


def test_without_weights_code_that_means_two_things_is_asked_about():
    def classifier(x):
        return pair(x[:2] / x.std())

    with pytest.raises(InputError, match=r"np\.asarray"):
        bq.from_pennylane(classifier, A)
    for kind in (lambda x: np.asarray(x), torch.as_tensor):
        model = bq.from_pennylane(lambda x, kind=kind: classifier(kind(x)), A)
        assert model(B)[0].tolist() == pytest.approx([*map(float, classifier(kind(B[0])))])


def test_a_function_that_cannot_be_followed_is_named_and_numpy_is_left_as_it_was():
    before = np.array, np.zeros, qml.numpy.zeros
    with pytest.raises(UnsupportedError, match=r"test_numpy.py, line \d+.*numpy.interp"):
        bq.from_pennylane(lambda x: pair(np.interp(x[:2], [0, 1], [0, 3])), A)
    assert (np.array, np.zeros, qml.numpy.zeros) == before
