"""A saved model can be trained again just as it was."""

import pytest
import torch

import bulwarq as bq
from bulwarq.defenses import Adversarial, Certified, GaussianNoise, Lipschitz, Trades
from bulwarq.errors import UnsupportedError

DATA = bq.load_data("iris", stratify=False)
THREAT = bq.Linf(0.1, scale=torch.tensor([1, 2, 0, 1]), bounds=(0, [9, 9, torch.inf, 9]))


def trained(model, *stages):
    for stage in stages:
        bq.train(model, DATA, epochs=2, **stage)
    return model


MAKERS = {
    "two stages": lambda: trained(
        bq.models.reuploading(DATA, n_layers=2, seed=3),
        {"seed": 5, "decay": False},
        {"defense": Adversarial(THREAT, steps=2) + Lipschitz(0.1), "learning_rate": 0.02},
    ),
    "certified": lambda: trained(bq.models.reuploading(DATA, n_layers=1), {"defense": Certified(bq.L2(0.1))}),
    "classical": lambda: trained(
        bq.models.fourier(DATA), {"defense": GaussianNoise(0.1, scale=[1, 0, 1, 1])}
    ),
    "stiq": lambda: bq.train_split(DATA, "stiq", n_layers=1, ansatz=[4, 6], epochs=2, seed=2),
    "sealed": lambda: trained(bq.train_split(DATA, head="linear", n_layers=1), {"defense": Trades(THREAT)}),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_loaded_model_is_retrained_to_the_same_weights(name, tmp_path):
    model = MAKERS[name]()
    bq.save(model, tmp_path / "m")
    again, other = (bq.retrain(bq.load(tmp_path / "m"), DATA, seed=seed) for seed in (None, 9))
    assert again(DATA.x_test).equal(model(DATA.x_test))
    assert not other(DATA.x_test).equal(model(DATA.x_test))


class Mine(Adversarial):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.head.weight.data.add_(1),
        lambda model: trained(model, {"defense": Mine(THREAT)}),
        lambda model: trained(model, {"optimizers": lambda m, rate: [torch.optim.SGD(m.parameters(), rate)]}),
        lambda model: (model.head.requires_grad_(False), trained(model, {})),
        lambda model: (model.head.weight.data.add_(1), trained(model, {})),
    ],
)
def test_training_that_was_not_recorded_leaves_no_recipe(change, tmp_path):
    model = trained(bq.models.fourier(DATA), {})
    change(model)
    bq.save(model, tmp_path / "m")
    with pytest.raises(UnsupportedError, match="not known how"):
        bq.retrain(bq.load(tmp_path / "m"), DATA)


def test_a_view_trains_the_recipe_of_its_model_and_a_wider_precision_keeps_it():
    model = bq.models.hybrid(DATA, n_layers=1)
    trained(model.on(bq.Simulator()), {})
    assert len(model.double().recipe.stages) == 1
