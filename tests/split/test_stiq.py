import copy

import pytest
import torch
import torch.nn.functional as F

import bulwarq as bq
from tests.split.providers import accuracy


def test_shares_are_wrong_alone_and_right_together(stiq, digits):
    assert accuracy(stiq, digits) > 0.9
    assert sum(accuracy(share, digits) for share in stiq.shares) / 2 < 0.55


def test_without_the_penalty_the_shares_are_useful(digits):
    pair = bq.train_split(digits, "stiq", penalty=0)
    assert sum(accuracy(share, digits) for share in pair.shares) / 2 > 0.6


def test_retraining_with_a_defence_keeps_the_shares_apart(stiq, digits):
    pair = copy.deepcopy(stiq)
    bq.train(pair, digits, defense=bq.defenses.Adversarial(bq.Linf(0.03)), epochs=30)
    assert accuracy(pair, digits) > 0.85
    assert pair.penalty(digits.x_test) < -0.9


@pytest.mark.parametrize("outputs", ["logits", "probabilities"])
@pytest.mark.parametrize(
    ("aggregator", "formula"),
    [
        ("mean", lambda a, b, c: (a + b + c) / 3),
        ("sum", lambda a, b, c: a + b + c),
        ("max", lambda a, b, c: a.maximum(b).maximum(c)),
        ("product", lambda a, b, c: a * b * c),
    ],
)
def test_aggregation_of_three_different_shares(digits, outputs, aggregator, formula):
    options = {"ansatz": [1, 6, "strongly-entangling"], "n_layers": 1, "epochs": 1}
    model = bq.train_split(digits, "stiq", aggregator=aggregator, outputs=outputs, **options).double()
    own = [share(digits.x_test) for share in model.shares]
    assert len({share.circuit for share in model.shares}) == 3
    if outputs == "logits":
        torch.testing.assert_close(model(digits.x_test), formula(*own))
    else:
        expected = F.normalize(formula(*(logits.softmax(1) for logits in own)), p=1, eps=1e-300)
        torch.testing.assert_close(model(digits.x_test).softmax(1), expected)


@pytest.mark.parametrize(
    ("divergence", "formula"),
    [
        ("cosine", lambda a, b: (a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1)),
        ("l1", lambda a, b: -(a.softmax(1) - b.softmax(1)).norm(p=1, dim=1)),
        ("l2", lambda a, b: -((a.softmax(1) - b.softmax(1)).norm(dim=1) ** 2)),
    ],
)
def test_the_loss_is_the_papers(digits, divergence, formula):
    pair = bq.train_split(digits, "stiq", divergence=divergence, penalty=0.3, epochs=1)
    x, y = digits.x_test, digits.y_test
    a, b = (share(x) for share in pair.shares)
    torch.testing.assert_close(pair.loss(x, y), F.cross_entropy((a + b) / 2, y) + 0.3 * formula(a, b).mean())


def test_a_loss_takes_arrays(stiq, digits):
    x, y = digits.x_test, digits.y_test
    assert stiq.loss(x.numpy(), y.numpy()) == stiq.loss(x, y)
