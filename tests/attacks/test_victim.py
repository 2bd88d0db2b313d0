"""Whatever a user passes as the model or the data, an attack and `evaluate` treat it alike."""

import copy

import pytest
import torch
from torch import nn

import bulwarq as bq
from tests.toy_models import Wrapped, linear_task

THREAT = bq.Linf(0.1, bounds=(0, 1))


@pytest.fixture(params=["attack", "evaluate"])
def attack(request):
    if request.param == "attack":
        return bq.attacks.PGD(steps=5, random_start=True)
    return lambda *arguments, **options: bq.evaluate(*arguments, **options).adversarial


def test_a_model_in_training_is_attacked_in_eval_mode_and_left_as_found(attack):
    _, x, y = linear_task(n_rows=20)
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU(), nn.Linear(8, 4))
    model[3].eval()
    model[4].bias.requires_grad_(False)
    model(x).sum().backward()
    pending, rng = model(x).sum(), torch.get_rng_state()
    state, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()

    found = attack(model, x, y, THREAT)

    assert [part.training for part in model] == [True, True, True, False, True]
    assert [weight.requires_grad for weight in model.parameters()] == [True] * 5 + [False]
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    assert model[0].weight.grad.equal(gradient)
    assert torch.get_rng_state().equal(rng)
    pending.backward()
    assert attack(model.eval(), x, y, THREAT).equal(found)


def test_no_grad_inference_mode_float64_and_numpy_change_nothing(attack):
    model, x, y = linear_task(n_rows=20)
    expected = attack(model, x, y, THREAT)
    with torch.no_grad():
        assert attack(model, x, y, THREAT).equal(expected)
    with torch.inference_mode():
        assert attack(model, x.clone(), y.clone(), THREAT).equal(expected)
    assert attack(model, x.numpy(), y.numpy(), THREAT).equal(expected)
    wide = attack(model, x.double(), y.tolist(), THREAT)
    assert wide.dtype == torch.float64
    assert wide.float().equal(expected)


def test_calls_keep_to_the_batch_size_and_may_change_their_input(attack):
    model, x, y = linear_task(n_rows=20)
    sizes, original = [], x.clone()
    careless = Wrapped(lambda rows: sizes.append(len(rows)) or model(rows.sub_(1) + 1).squeeze(), model)
    found = attack(careless, x, y, THREAT, batch_size=7)
    assert max(sizes) == 7
    assert x.equal(original)
    assert (model(found).argmax(1) != y).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.full((3, 12), torch.nan)}, "NaN"),
        ({"x": torch.zeros(12)}, "For one sample"),
        ({"x": torch.zeros(3, 5)}, r"shape \(3, 5\)"),
        ({"x": torch.full((3, 12), 3.1)}, "outside the bounds"),
        ({"y": [0, 1, 4]}, "4 in row 2"),
        ({"y": [0, 1]}, "one label for each"),
        ({"threat": 0.1}, "Linf"),
        ({"threat": bq.Linf(1e300)}, "can hold"),
        ({"model": "model.safetensors"}, "bq.load"),
        ({"model": nn.Linear}, "Give a torch module"),
        ({"model": lambda rows, weights: rows @ weights}, "missing 1 required"),
        ({"model": lambda rows: torch.full((len(rows),), 2)}, "class numbers, such as 2"),
        ({"seed": -1}, "seed"),
        ({"model": Wrapped(lambda rows: (rows, rows))}, "returned a tuple"),
        ({"model": Wrapped(lambda rows: rows * torch.nan)}, "output has NaN"),
    ],
)
def test_bad_input_gets_one_clear_error(attack, change, message):
    model, x, y = linear_task(n_rows=3)
    with pytest.raises(bq.BulwarqError, match=message):
        attack(**{"model": model, "x": x, "y": y, "threat": THREAT} | change)
    assert model.training
