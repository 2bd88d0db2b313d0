import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bulwarq as bq
from bulwarq.errors import InputError, TrainingError
from bulwarq.models.recipe import Schedule
from bulwarq.models.seeds import seeded
from bulwarq.training import Adam, Objective
from tests.small_data import accuracy, blobs, same_weights

DATA = blobs()


def small(data=DATA):
    return bq.models.reuploading(data, n_layers=4)


def test_a_seed_fixes_the_run_and_spares_the_global_generator():
    models, state = [small() for _ in range(3)], torch.get_rng_state()
    for model, seed in zip(models, (1, np.int64(1), 2), strict=True):
        history = bq.train(model, DATA, epochs=2, seed=seed)
    assert same_weights(models[0].state_dict(), models[1].state_dict())
    assert not same_weights(models[0].state_dict(), models[2].state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert type(history).model_validate_json(history.model_dump_json()) == history


def test_a_model_remembers_every_split_that_it_was_trained_on():
    first, second = bq.load_data("iris", seed=0), bq.load_data("iris", seed=1)
    model = small(first)
    for data in (first, second, second):
        bq.train(model, data, epochs=1)
    assert model.schema.splits == first.schema.splits + second.schema.splits
    assert len(model.schema.splits) == 2


def test_test_rows_are_never_read():
    first, second = small(), small()
    bq.train(first, DATA, epochs=2)
    bq.train(second, replace(DATA, x_test=DATA.x_test * 0, y_test=DATA.y_test * 0), epochs=2)
    assert same_weights(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_adam_takes_the_steps_of_torch(dtype):
    ours = [torch.arange(3.0).to(dtype).requires_grad_() for _ in range(2)]  # the second gets no gradient
    theirs = copy.deepcopy(ours)
    for weights, optimizer in ((ours, Adam(ours, 0.1)), (theirs, torch.optim.Adam(theirs, 0.1))):
        for _ in range(5):
            weights[0].grad = None
            (weights[0] - 0.3).abs().pow(3).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_any_module_trains_in_its_own_precision_even_inside_no_grad():
    with seeded(0):
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)).double()
    with torch.no_grad():
        bq.train(model, DATA, epochs=15, batch_size=19)  # 96 rows would leave a batch of one
    assert accuracy(model, DATA.x_test.double(), DATA.y_test) == 1
    assert not model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
@pytest.mark.parametrize(
    "defense", [None, bq.defenses.Adversarial(bq.Linf(0.01)), bq.defenses.Trades(bq.L2(0.01))]
)
def test_one_output_means_two_classes(last, defense):
    data = blobs(n_classes=2)
    with seeded(0):
        model = nn.Sequential(nn.Linear(5, 1), last)
    bq.train(model, data, defense=defense, epochs=15, learning_rate=0.2)
    assert torch.equal(model(data.x_test).flatten() > 0, data.y_test.bool())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "build", [small, lambda: bq.models.amplitude(DATA, n_layers=3), lambda: nn.Linear(5, 3)]
)
def test_a_model_on_a_gpu_trains_as_on_the_cpu(build):
    here = build()
    there = copy.deepcopy(here).cuda()
    defense = bq.defenses.Adversarial(bq.L2(0.05)) + bq.defenses.GaussianNoise(0)
    if isinstance(here, bq.models.Reuploading):
        defense += bq.defenses.Lipschitz()
    cpu, gpu = (bq.train(model, DATA, defense=defense, epochs=3) for model in (here, there))
    assert gpu.loss == pytest.approx(cpu.loss, rel=0.05)
    assert all(weight.is_cuda for weight in there.parameters())


def test_own_optimisers_follow_the_schedule_and_frozen_weights_stay():
    model, made = small(), []
    model.bias.requires_grad_(False)
    before = copy.deepcopy(model)

    def sgd(model, rate):
        made.append(torch.optim.SGD(model.parameters(), rate))
        return made

    bq.train(model, DATA, optimizers=sgd, epochs=2, batch_size=96, learning_rate=0.2)
    assert made[0].param_groups[0]["lr"] == pytest.approx(0.1)
    assert torch.equal(model.bias, before.bias)
    assert not torch.equal(model.weight, before.weight)


@given(st.integers(1, 10**8))
def test_the_default_work_is_bounded_whatever_the_rows(n_rows):
    recipe = Schedule().for_rows(n_rows)
    assert 1 <= recipe.epochs <= 120
    assert recipe.epochs * n_rows <= 300_000 + n_rows
    assert recipe.batch_size <= 256


def test_an_objective_starts_once_and_only_after_all_checks(mocker):
    objective = Objective()
    start = mocker.spy(objective, "start")
    with pytest.raises(InputError):
        bq.train(small(), DATA, defense=objective, seed=-1)
    bq.train(small(), DATA, defense=objective + bq.defenses.Lipschitz(), epochs=2)
    start.assert_called_once()


class Poison(Objective):
    def __init__(self, spoil, start):
        self.spoil, self.onset = spoil, start

    def __call__(self, model, x, y, progress=1.0):
        loss = super().__call__(model, x, y)
        return self.spoil(loss) if progress >= self.onset else loss


@pytest.mark.parametrize("build", [small, lambda: bq.models.fourier(DATA)])
@pytest.mark.parametrize("start", [0.5, 0.98])
@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: loss + (0 * loss).sqrt()])
def test_a_nan_loss_or_gradient_stops_training_and_leaves_learned_weights(build, start, spoil):
    model = build()
    with pytest.raises(TrainingError, match=r"in epoch (11|20),"):
        bq.train(model, DATA, defense=Poison(spoil, start), epochs=20)
    assert accuracy(model, DATA.x_test, DATA.y_test) > 0.9


def test_an_absurd_learning_rate_leaves_the_first_weights():
    model = small()
    with pytest.raises(TrainingError, match="Lower learning_rate"):
        bq.train(model, DATA, learning_rate=1e36)
    assert same_weights(model.state_dict(), small().state_dict())


NAMED = blobs(class_names=list("abc"), feature_names=list("vwxyz"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (blobs((4,)), {}, r"shape \(4,\)"),
        (blobs(n_classes=2), {}, "2 classes"),
        (blobs(class_names=list("bac")), {}, "Class 0 is 'b'"),
        (blobs(feature_names=list("vwxzy")), {}, "Feature 3 is 'z'"),
        (replace(NAMED, x_train=NAMED.x_train.index_fill(0, torch.tensor(90), torch.inf)), {}, "row 90"),
        (replace(NAMED, y_train=NAMED.y_train.index_fill(0, torch.tensor(90), 3)), {}, "3 in row 90"),
        (replace(NAMED, x_train=NAMED.x_train[:0], y_train=NAMED.y_train[:0]), {}, "0 training rows"),
        ((NAMED.x_train, NAMED.y_train), {}, "from_arrays"),
        (NAMED, {"epochs": 0, "learning_rate": torch.nan}, "epochs is 0.*learning_rate is nan"),
        (NAMED, {"seed": 0.5}, "seed is 0.5"),
        (NAMED, {"optimizers": torch.optim.SGD}, "no list of optimisers"),
        (NAMED, {"optimizers": lambda model, rate: torch.optim.SGD(model.parameters(), rate)}, "no list"),
        (NAMED, {"optimizers": lambda model, rate: []}, "no list"),
        (NAMED, {"defense": "adversarial"}, "bulwarq.defenses"),
        (NAMED, {"defense": bq.defenses.Adversarial(bq.Linf(0.1, bounds=(0, 0.5)))}, "outside the bounds"),
    ],
)
def test_bad_input_is_refused_before_any_step(data, options, message):
    model = small(NAMED)
    with pytest.raises(InputError, match=message):
        bq.train(model, data, **options)
    assert same_weights(model.state_dict(), small(NAMED).state_dict())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(4, 3), r"failed on x of shape \(2, 5\)"),
        (nn.Linear(5, 1), r"returns 1 output per row, but the data has 3"),
        (nn.LSTM(5, 3), "returned a tuple"),
        (nn.LazyLinear(3), "Run it on a batch first"),
        (nn.Identity(), "nothing to train"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        bq.train(model, DATA)


@pytest.mark.parametrize(
    "defense", [None, bq.defenses.Adversarial(bq.Linf(0.05)), bq.defenses.Trades(bq.Linf(0.05))]
)
def test_a_model_that_returns_probabilities_learns_as_its_logits_would(defense):
    data, plain = blobs(), torch.nn.Linear(5, 3)
    softened = torch.nn.Sequential(copy.deepcopy(plain), torch.nn.Softmax(1))
    losses = [bq.train(model, data, defense=defense, epochs=2).loss for model in (plain, softened)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
@pytest.mark.parametrize(
    "defense", [None, bq.defenses.Adversarial(bq.Linf(0.05)), bq.defenses.Trades(bq.Linf(0.05))]
)
def test_a_lone_probability_learns_as_its_logit_would(last, defense):
    data = blobs(n_classes=2)
    with seeded(0):
        plain = nn.Linear(5, 1)
    softened = nn.Sequential(copy.deepcopy(plain), nn.Sigmoid(), last)
    losses = [bq.train(model, data, defense=defense, epochs=3).loss for model in (plain, softened)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert softened(data.x_test).numel() == len(data.x_test)


def test_a_lone_logit_that_starts_out_like_a_probability_is_still_learnt_as_a_logit():
    data, model = blobs(n_classes=2), nn.Linear(5, 1)
    nn.init.zeros_(model.weight)
    nn.init.constant_(model.bias, 0.5)
    history = bq.train(model, data, epochs=30, learning_rate=0.1)
    loss = nn.functional.binary_cross_entropy_with_logits(model(data.x_train)[:, 0], data.y_train.float())
    assert history.loss[-1] == pytest.approx(loss.item(), rel=0.01)
    assert bq.evaluate(model, data.x_test, data.y_test, bq.Linf(0)).clean_accuracy == 1


@pytest.mark.parametrize(("built", "given"), [([0, 1], [3, 8]), ([3, 8], [0, 1])])
def test_the_digits_0_and_1_do_not_pass_for_unnamed_classes(built, given):
    model, data = (
        bq.models.fourier(bq.load_data("digits", classes=built)),
        bq.load_data("digits", classes=given),
    )
    with pytest.raises(InputError, match=f"Class 0 is '{given[0]}' in the data"):
        bq.train(model, data)
    arrays = bq.Dataset.from_arrays(data.x_train, data.y_train, data.x_test, data.y_test)
    assert bq.train(model, arrays, epochs=1).epochs == 1
