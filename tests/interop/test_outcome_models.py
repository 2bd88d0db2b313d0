"""Imported models that read outcome probabilities, in the rest of the toolkit."""

from functools import partial

import pytest
import torch
from pydantic import ValidationError
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.backends.outcomes import outcome_probabilities, zero_probability
from bulwarq.circuits import Circuit, Slot, op
from bulwarq.interop.recording import import_source
from bulwarq.interop.sources import Source
from bulwarq.models.outputs import LOGITS
from bulwarq.program import runner
from bulwarq.program.listing import Listing
from tests.backends.test_outcomes import OnlyPauliStrings
from tests.random_circuits import random_angles, random_circuit

X = torch.rand(6, 2, generator=torch.Generator().manual_seed(0))
SUPPORT = torch.tensor([[0.1, 0.9], [0.8, 0.2], [0.5, 0.6]])


def chain(n_qubits):
    rotations = [op("RY", qubit, Slot(qubit % 2)) for qubit in range(n_qubits)]
    return Circuit(n_qubits, [*rotations, *(op("CRY", (q, q + 1), 0.9) for q in range(n_qubits - 1))])


def parity(x, backend, n_qubits=3):
    odd = torch.tensor([outcome.bit_count() % 2 for outcome in range(2**n_qubits)]).to(x)
    values = outcome_probabilities(backend, chain(n_qubits), 3 * x, range(n_qubits)[::-1])
    return values @ torch.stack([1 - odd, odd], 1)


def kernel(x, backend):
    pairs = torch.cat([x.repeat_interleave(3, 0), -SUPPORT.to(x).repeat(len(x), 1)], 1)[:, [0, 2, 1, 3]]
    circuit = Circuit(2, [op("RY", slot // 2, Slot(slot)) for slot in range(4)])
    values = zero_probability(backend, circuit, 3 * pairs).reshape(-1, 3)
    return values @ x.new_tensor([[1, 0], [0, 1], [-0.3, 0.2]])


def overlap(x, backend):
    zero = zero_probability(backend, chain(2), 3 * x)
    return torch.stack([zero, 0.7 - zero], 1)


def imported(function):
    source = Source("model", function, lambda x: function(x, bq.Simulator()), outputs=LOGITS)
    return import_source(source, X)


every_model = pytest.mark.parametrize("function", [parity, kernel, overlap])


@every_model
def test_it_is_one_step_that_is_saved_and_runs_on_any_backend(function, tmp_path):
    bq.save(imported(function), tmp_path / "model.bq")
    model, expected = bq.load(tmp_path / "model.bq"), function(X, OnlyPauliStrings())
    assert [step.operation for step in model.config.steps].count("circuit") == 1
    assert len(model.config.steps) <= 4
    assert_close(model(X), expected)
    assert_close(model.on(bq.Simulator(shots=10**8, seed=0))(X), expected, atol=1e-3, rtol=0)
    own = OnlyPauliStrings()
    own.noisy = False
    assert_close(model.on(own)(X), expected)


@pytest.mark.parametrize(
    "change",
    [{"qubits": [0, 0, 1]}, {"qubits": [0, 1, 3]}, {"qubits": []}, {"n_qubits": 4}, {"x": 1}],
)
def test_a_file_with_wrong_outcomes_is_refused(change):
    stored = imported(parity).config.model_dump(mode="json", exclude={"origin"})
    Listing(**stored)
    stored["runs"][0]["observables"] |= change
    with pytest.raises(ValidationError):
        Listing(**stored)


@every_model
@pytest.mark.filterwarnings("ignore:This model is not calibrated")
@pytest.mark.parametrize("noise", [None, bq.Noise(depolarizing=0.02, readout_1_as_0=0.05)])
def test_proofs_agree_with_a_fine_grid(function, noise):
    model, eps = imported(function).on(bq.Simulator(noise=noise)), 0.12
    x = torch.rand(30, 2, generator=torch.Generator().manual_seed(1))
    steps = torch.cartesian_prod(*[torch.linspace(-eps, eps, 15)] * 2)
    y = function(x, model.backend).argmax(1)
    around = function((x[:, None] + steps).flatten(0, 1), model.backend).argmax(1).view(len(x), -1)
    robust = (around == y[:, None]).all(1)
    assert 0 < robust.sum() < len(x)
    assert torch.equal(bq.certify(model, x, y, bq.Linf(eps)).certified, robust)


def test_twelve_qubits_are_proved():
    model = imported(lambda x, backend: parity(x / 30, backend, 12))
    y = model(X).argmax(1)
    assert bq.certify(model, X, y, bq.Linf(1e-3)).certified.all()
    assert not bq.certify(model, X, 1 - y, bq.Linf(1e-3)).certified.any()


@pytest.mark.parametrize(("function", "words"), [(parity, "qubits [2, 1, 0]"), (overlap, "left: 00")])
def test_it_is_exported(function, words):
    model = imported(function)
    assert_close(bq.to_pennylane(model)(X), model(X))
    assert words in bq.to_qasm(model, X[0])
    assert len(bq.to_qiskit(model).metadata["observables"]) == len(model.observables)


@pytest.mark.parametrize("function", [parity, overlap])
def test_the_theft_audit_reads_its_outcomes(function):
    model, x = imported(function), torch.rand(120, 2, generator=torch.Generator().manual_seed(2))
    data = bq.load_data((x, model(x).argmax(1)))
    audit = bq.audit_theft(model, data, labels=[1], draws=4, queries=[10])
    assert audit.accuracy == 1


def pairs(x, backend, *, seed, amplitudes, alike):
    """Every gate on either side of the cut. Unless `alike`, the runs differ before it too."""
    start, end = random_circuit(2, seed, repeats=1), random_circuit(2, seed + 1, repeats=1)
    first = (x @ random_angles(start, 2, seed).to(x)).repeat_interleave(3, 0)
    if not alike:
        first = first + torch.arange(3).repeat(len(x))[:, None]
    angles = torch.cat([first, random_angles(end, 3, seed).to(x).repeat(len(x), 1)], 1)
    state = torch.cat([x, 1 - x], 1).repeat_interleave(3, 0) if amplitudes else None
    return zero_probability(backend, start.then(end), angles, state=state).reshape(-1, 3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("amplitudes", [False, True])
@pytest.mark.parametrize("alike", [False, True])
def test_runs_that_start_alike_take_one_state_per_row(seed, amplitudes, alike, monkeypatch):
    function = partial(pairs, seed=seed, amplitudes=amplitudes, alike=alike)
    model, x, sizes, states = imported(function), X.clone().requires_grad_(), [], bq.Simulator.states

    def counted(self, circuit, angles, **options):
        sizes.append(len(angles))
        return states(self, circuit, angles, **options)

    monkeypatch.setattr(bq.Simulator, "states", counted)
    found, expected = model(x), function(x, OnlyPauliStrings())
    assert sizes == ([6] if alike else [])
    assert_close(found, expected)
    gradients = [torch.autograd.grad(values[:, 1].sum(), x) for values in (found, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert model(X[:0]).shape == (0, 3)


def test_a_kernel_with_shots_draws_for_each_pair():
    model = imported(partial(pairs, seed=0, amplitudes=False, alike=True))
    counts = 10 * model.on(bq.Simulator(shots=10, seed=0))(X)
    assert_close(counts, counts.round())


def test_many_rows_go_in_chunks(monkeypatch):
    class Counting(bq.Simulator):
        def expectations(self, circuit, angles, *others, **options):
            sizes.append(len(angles))
            return super().expectations(circuit, angles, *others, **options)

    monkeypatch.setattr(runner, "_CHUNK_NUMBERS", 48)
    sizes, x = [], X.clone().requires_grad_()
    found, expected = imported(kernel).on(Counting())(x), kernel(x, bq.Simulator())
    assert sizes == [12, 6]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(values[:, 0].sum(), x) for values in (found, expected)))
