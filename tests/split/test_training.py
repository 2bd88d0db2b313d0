"""Either kind of split model is a torch module like any other."""

import copy
import io

import numpy as np
import pytest
import torch

import bulwarq as bq
from benchmarks.split_tasks import score, task
from bulwarq.split import Sealed
from tests.split.providers import accuracy


def test_the_default_is_sealed_and_a_seed_fixes_it(sealed, digits):
    state = torch.get_rng_state()
    same, other = (bq.train_split(digits, seed=seed) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert isinstance(same, Sealed)
    assert torch.equal(same(digits.x_test), sealed(digits.x_test))
    assert not torch.equal(other.shares[0].weight, sealed.shares[0].weight)


def test_numpy_integers_are_integers(sealed, digits):
    assert bq.train_split(digits, n_qubits=np.int64(4), n_shares=np.int64(2)).config == sealed.config


def test_saving_pickling_and_copying(pair, digits, tmp_path):
    bq.save(pair, tmp_path / "pair.safetensors")
    torch.save(pair, pickled := io.BytesIO())
    unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for again in (bq.load(tmp_path / "pair.safetensors"), unpickled, copy.deepcopy(pair)):
        assert torch.equal(again(digits.x_test), pair(digits.x_test))


@pytest.mark.parametrize("n_rows", [0, 1, 7])
def test_a_batch_equals_a_loop_over_rows(pair, digits, n_rows):
    torch.testing.assert_close(pair(digits.x_test[:n_rows]), pair(digits.x_test)[:n_rows], atol=2e-3, rtol=0)


def test_input_gradients_are_right(pair, digits):
    x = digits.x_test[:1].double().requires_grad_()
    assert torch.autograd.gradcheck(copy.deepcopy(pair).double(), x, fast_mode=True)


def test_an_attack_lowers_accuracy(pair, digits):
    moved = bq.attacks.PGD()(pair, digits.x_test, digits.y_test, bq.Linf(0.2))
    assert (pair(moved).argmax(1) == digits.y_test).float().mean() < accuracy(pair, digits) - 0.3


@pytest.mark.parametrize("options", [{"method": "stiq", "epochs": 2}, {"head": "linear"}])
def test_a_linear_model_combines_its_shares_affinely(digits, options):
    model = bq.train_split(digits, n_shares=3, **options).double()
    a, b = (model.expectations(x) for x in (digits.x_test[:5], digits.x_test[5:10]))
    between = [0.3 * one + 0.7 * other for one, other in zip(a, b, strict=True)]
    torch.testing.assert_close(
        model.combine(between), 0.3 * model(digits.x_test[:5]) + 0.7 * model.combine(b)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "secret"}, "'sealed' or 'stiq'"),
        ({"device": "abacus"}, "cannot use the device 'abacus'"),
        ({"n_shares": 1}, "n_shares is 1"),
        ({"n_shares": 3, "ansatz": [1, 2]}, "2 ansatzes were given for 3 shares"),
        ({"penalty": 0.5}, "penalty would have no effect"),
        ({"epochs": 5}, "epochs would have no effect"),
        ({"defense": "adversarial"}, "bulwarq.defenses"),
        ({"method": "stiq", "head": "linear"}, "head would have no effect"),
        ({"method": "stiq", "penalty": -1}, "penalty is -1"),
        ({"method": "stiq", "aggregator": "median"}, "aggregator is 'median'"),
        ({"method": "stiq", "epochs": 0}, "epochs is 0"),
    ],
)
def test_bad_settings_are_refused(digits, options, message):
    with pytest.raises(bq.BulwarqError, match=message):
        bq.train_split(digits, **options)


def test_both_methods_keep_the_unprotected_models_accuracy_on_kmnist(real_data):
    data = task(real_data, "KMNIST", seed=0)
    plain = bq.models.hybrid(data)
    bq.train(plain, data)
    reference, _ = score(plain, data)
    assert score(bq.train_split(data, "stiq"), data)[0] > reference - 2
    assert score(bq.train_split(data).on(bq.Simulator(shots=4000, seed=0)), data)[0] >= reference
