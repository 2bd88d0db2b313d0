"""Functions that compute in JAX around their QNodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
import pytest
import torch
from jax.experimental import disable_x64, enable_x64
from numpy.testing import assert_allclose

import bulwarq as bq
from bulwarq.errors import UnsupportedError
from bulwarq.interop.jax.interpreter import replay
from bulwarq.interop.jax.source import jax_source

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (24, 2))
Y = (X[:, 0] > 0).astype(int)
DATA = bq.Dataset.from_arrays(X[:16], Y[:16], X[16:], Y[16:])


@pytest.fixture(autouse=True)
def _in_double_precision():
    with enable_x64():
        yield


def layers(x, angles):
    qml.AngleEmbedding(x, range(2), rotation="Y")
    qml.BasicEntanglerLayers(angles, range(2))
    return [qml.expval(qml.Z(0)), qml.expval(qml.Z(1))]


circuit = qml.QNode(layers, qml.device("default.qubit", wires=2))


def start():
    return {"params": {"angles": jnp.array([[0.3, -0.8]]), "mix": jnp.array([[1.0, 0.4], [-0.5, 2.0]])}}


def hybrid(params, x):
    return params["mix"] @ jnp.array(circuit(2 * x[::-1] + 0.1, params["angles"]))


ARITHMETIC = {
    "softmax": lambda a: jax.nn.softmax(a, 0) + jax.nn.log_softmax(a) + jax.nn.logsumexp(a),
    "activations": lambda a: jax.nn.relu(a) + jax.nn.gelu(a) + jax.nn.softplus(a) + jax.nn.sigmoid(a),
    "contractions": lambda a: jnp.einsum("bi,bj,kj->kbi", a, a[:, :2], a[:, 1:]).sum(2) @ a,
    "indexing": lambda a: a[jnp.array([1, 0, 1]), ::-2].at[0, 1].set(a[1, 1]),
    "filled index": lambda a: a.at[jnp.array([0, 5])].get(mode="fill", fill_value=7.0),
    "layout": lambda a: jnp.pad(jnp.roll(a.T, 1).reshape(2, 3, order="F"), 1, constant_values=a[0, 0]),
    "joins": lambda a: jnp.concatenate(jnp.split(jnp.kron(a, a)[:, 1::2], 2)[::-1], 1),
    "statistics": lambda a: jnp.array([a.std(), a.prod(), a.min(), jnp.linalg.norm(a), (a > 0).sum()]),
    "running sums": lambda a: jax.lax.cumsum(a, 1, reverse=True) + a.cumsum(0) ** 3,
    "choices": lambda a: jnp.where((a > 0) & (a < 0.5), a % 0.3, jnp.clip(a, -0.2, 0.7)),
    "branches": lambda a: jax.lax.switch((a[0, 0] > 0) + (a[0, 1] > 0) * 1, [jnp.sin, jnp.cos, jnp.exp], a),
    "checkpoint": jax.checkpoint(lambda a: a * jnp.arange(3)),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_replayed_jaxpr_gives_what_jax_gives(name):
    program, compiled = jax.make_jaxpr(ARITHMETIC[name])(np.zeros((2, 3))), jax.jit(ARITHMETIC[name])
    for a in np.random.default_rng(1).normal(size=(8, 2, 3)):
        assert_allclose(replay(program, [torch.tensor(a)])[0], compiled(a), atol=1e-12)


def test_all_that_is_replayed_can_be_saved(tmp_path):
    def classifier(angles, x):
        a = jnp.outer(jnp.array(circuit(x, angles)), jnp.array([1.0, -0.5, 0.3]))
        return sum(function(a).sum() for function in ARITHMETIC.values())

    model = bq.from_pennylane(classifier, X[:4], weights={"angles": jnp.ones((1, 2))})
    bq.save(model, tmp_path / "model.safetensors")
    found = bq.load(tmp_path / "model.safetensors")(torch.tensor(X[-1:]))
    assert_allclose(found.item(), classifier(jnp.ones((1, 2)), X[-1]), atol=1e-9)


def test_a_compiled_function_imports_and_still_works(tmp_path):
    compiled, weights = jax.jit(jax.vmap(hybrid, (None, 0))), start()
    before = compiled(weights["params"], X[:1])  # the shape that is traced is now in the cache

    def classifier(params, x):
        return compiled(params, x)

    model = bq.from_pennylane(classifier, DATA, weights=weights)
    assert model.encoding == "affine"
    assert_allclose(compiled(weights["params"], X[:1]), before)
    bq.train(model, DATA, epochs=2, defense=bq.defenses.Adversarial(bq.Linf(0.1)))
    model.write_back(weights)
    bq.save(model, tmp_path / "model.safetensors")
    after = bq.load(tmp_path / "model.safetensors")(torch.tensor(X[:1])).detach()
    assert_allclose(compiled(weights["params"], X[:1]), after, atol=1e-9)
    assert not np.allclose(before, after)


def test_single_precision_scan_and_a_cached_branch():
    def step(x, angles):
        return jnp.tanh(jnp.array(circuit(x, angles[None]))), None

    def twice(params, x):
        return jax.lax.scan(step, x, params["mix"])[0]

    def classifier(params, x):
        return jax.lax.cond(x[0] > 0, twice, hybrid, params, x)

    with disable_x64():
        weights = start()
        model = bq.from_pennylane(classifier, DATA, weights=weights)
        wanted = jax.jit(jax.vmap(classifier, (None, 0)))(weights["params"], X)
    assert_allclose(model(torch.tensor(X).float()).detach(), wanted, atol=1e-5)


def test_amplitudes_stay_affine():
    @qml.qnode(qml.device("default.qubit", wires=2))
    def embedded(angle, x):
        qml.AmplitudeEmbedding(jnp.flip(x), range(2), pad_with=0.5)
        qml.RY(angle, 0)
        return qml.probs(0)

    model = bq.from_pennylane(embedded, DATA, weights={"angle": 0.4})
    assert model.encoding == "amplitude"
    assert_allclose(model(torch.tensor(X[:1]))[0].detach(), embedded(0.4, X[0]), atol=1e-9)


def test_a_compiled_function_does_not_reach_its_remote_device():
    class Remote(qml.devices.Device):
        calls = 0

        def execute(self, circuits, execution_config=None):
            Remote.calls += 1
            return qml.device("default.qubit").execute(circuits)

    remote = qml.QNode(layers, Remote(wires=2))
    compiled, angles = jax.jit(lambda angles, x: jnp.array(remote(x, angles))), jnp.ones((1, 2))
    wanted = np.array(compiled(angles, jnp.array(X[0])))
    assert Remote.calls == 1
    model = bq.from_pennylane(compiled, DATA, weights={"angles": angles})
    assert Remote.calls == 1
    assert_allclose(model(torch.tensor(X[:1]))[0].detach(), wanted, atol=1e-9)


@pytest.mark.parametrize(
    ("front", "fault"),
    [
        (jnp.sort, "JAX's sort"),
        (lambda x: x[(x > 0).astype(int)], "takes an index from the input"),
        (lambda x: x if x[0] > 0 else -x, r"test_jax.py, line \d+.*TracerBoolConversionError"),
    ],
)
def test_what_cannot_be_replayed_is_named(front, fault):
    with pytest.raises(UnsupportedError, match=fault):
        bq.from_pennylane(lambda params, x: hybrid(params, front(x)), DATA, weights=start())


def test_a_function_without_jax_is_left_to_others():
    assert jax_source(circuit, {"angles": np.ones((1, 2))}, DATA.x_train) is None
