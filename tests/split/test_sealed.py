import copy
from dataclasses import replace

import pytest
import torch

import bulwarq as bq
from bulwarq.cli.split import split
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.split import kernel_head
from tests.small_data import blobs
from tests.split.providers import Provider, accuracy


def with_rows(data, x, y):
    return bq.Dataset.from_arrays(x, y, data.x_test, data.y_test, bounds=data.bounds)


def transcript(data, method="sealed", **options):
    """All that four providers get from training, moving to new hosts, calibrating and serving."""
    first, second = ([Provider("a", scale=scale), Provider("b", scale=scale)] for scale in (0.8, 0.5))
    pair = bq.train_split(data, method, backends=first, **options)
    pair.on(*second).calibrate(data, n_rows=50)(data.x_train)
    return [provider.received for provider in first + second]


@pytest.mark.parametrize("source", ["digits", "iris", "wine"])
@pytest.mark.parametrize("head", ["kernel", "linear"])
def test_what_providers_receive_depends_on_neither_labels_nor_order(source, head):
    data = bq.load_data(source)
    x, y = (torch.cat([part[:300], part[:5]]) for part in (data.x_train, data.y_train))  # with repeats
    shuffle, by_class = torch.randperm(len(x), generator=torch.manual_seed(0)), y.argsort()
    expected = transcript(with_rows(data, x, y), head=head)
    assert [len(received) for received in expected] == [1, 1, 2, 2]
    for changed in ((x, y[shuffle]), (x[shuffle], y[shuffle]), (x[by_class], y[by_class])):
        assert transcript(with_rows(data, *changed), head=head) == expected


def test_nor_does_the_number_of_classes_choose_the_circuits(tmp_path):
    many = blobs(n_classes=12, n_rows=60)
    few = bq.Dataset.from_arrays(many.x_train, many.y_train % 3, many.x_test, many.y_test % 3)
    assert transcript(many) == transcript(few)
    assert transcript(many, encoding="rz-cnot") == transcript(few, encoding="rz-cnot")
    bq.save(bq.train_split(many), tmp_path / "pair.bwq")
    with pytest.raises(UnsupportedError, match=r"'acme'.*more than 10.*guarantee"):
        bq.load(tmp_path / "pair.bwq").on(Provider())


def test_nor_do_labels_choose_the_rows_of_an_unstratified_split():
    generator = torch.manual_seed(0)
    x = torch.rand(100, 3, generator=generator).repeat(2, 1)  # copies, whose labels often disagree
    sources = [(x.numpy(), torch.randint(3, (200,), generator=generator).numpy()) for _ in range(2)]
    one, other = (bq.load_data(source, stratify=False) for source in sources)
    assert transcript(one) == transcript(other)
    assert len(one.x_test) == 40
    assert torch.equal(bq.load_data(sources[0], like=one.schema).x_test, one.x_test)


def test_a_stratified_split_is_never_sent():
    data, provider = bq.load_data("iris"), Provider(scale=0.5)
    with pytest.raises(UnsupportedError, match="stratify=False"):
        bq.train_split(data, backends=provider)
    view = bq.train_split(bq.load_data("iris", stratify=False)).on(provider)
    for send in view.calibrate, view.fit, view.shares[0].calibrate:
        with pytest.raises(UnsupportedError, match="stratify=False"):
            send(data)
    assert not provider.received


def test_nor_is_a_front_that_was_fitted_to_one_at_home(tmp_path):
    pair = bq.train_split(bq.load_data("iris"))
    bq.save(pair, tmp_path / "pair.safetensors")
    for model in pair, pair.shares[1], bq.load(tmp_path / "pair.safetensors"):
        with pytest.raises(UnsupportedError, match=r"'acme'.*stratify=False"):
            model.on(Provider())


def test_a_head_that_learns_from_a_stratified_split_at_home_can_still_be_hosted():
    data, provider = bq.load_data("iris", stratify=False), Provider()
    pair = bq.train_split(data)
    pair.on(provider)(data.x_test)
    pair.fit(bq.load_data("iris")).on(provider)(data.x_test)
    first, second, *later = provider.received
    assert later == [first, second]
    assert [split.stratified for split in pair.schema.splits] == [False, True]


def test_a_lone_share_sorts_its_batch_too(sealed, digits):
    provider, x = Provider(), digits.x_test
    share = sealed.on(provider).shares[0]
    for order in torch.arange(len(x)), digits.y_test.argsort():
        torch.testing.assert_close(share.expectations(x[order]), sealed.expectations(x)[0][order])
    assert provider.received[0] == provider.received[1]


def test_the_command_line_splits_without_labels(tmp_path):
    split("iris", tmp_path / "pair.safetensors")
    assert [own.stratified for own in bq.load(tmp_path / "pair.safetensors").schema.splits] == [False]


def test_the_same_record_does_tell_labels_apart_under_stiq():
    data = bq.load_data("iris")
    labellings = (with_rows(data, data.x_train, y) for y in (data.y_train, data.y_train.roll(7)))
    one, other = (transcript(labelled, "stiq", epochs=2, n_layers=1) for labelled in labellings)
    assert one != other


def test_training_costs_one_circuit_a_row_a_share(digits):
    hosts = Provider("a", scale=0.7), Provider("b")
    pair = bq.train_split(digits, backends=hosts)
    for host, share in zip(hosts, pair.shares, strict=True):
        ((circuit, angles, observables, _, gradient),) = host.received
        assert len(angles) == 4 * circuit.n_slots * len(digits.x_train)
        assert (circuit, len(set(observables)), gradient) == (share.circuit, 15, False)


def test_it_is_accurate_at_finite_shots(sealed, digits):
    assert accuracy(sealed.on(bq.Simulator(shots=4000, seed=0)), digits) > 0.95


def test_wide_shares_stay_clear_of_the_shot_noise(digits):
    pair = bq.train_split(digits, n_qubits=10, n_components=10)
    assert pair.shares[0].expectations(digits.x_test).std(0).mean() > 3 / 4000**0.5


LEAKS = {
    "plain training": lambda view, data: bq.train(view, data),
    "adversarial training": lambda view, data: bq.train(
        view, data, defense=bq.defenses.Adversarial(bq.Linf(0.1))
    ),
    "a defence from the start": lambda view, data: bq.train_split(
        data, backends=view.backends, defense=bq.defenses.Adversarial(bq.Linf(0.1))
    ),
    "a loop of one's own": lambda view, data: view.train()(data.x_train),
    "training mode set before": lambda view, data: (
        view.on(bq.Simulator()).train().on(*view.backends)(data.x_train)
    ),
    "input gradients": lambda view, data: view(data.x_test.clone().requires_grad_()),
    "a share's input gradients": lambda view, data: view.shares[1].expectations(
        data.x_test.clone().requires_grad_()
    ),
    "an attack with no gradients": lambda view, data: bq.attacks.Square()(
        view, data.x_test, data.y_test, bq.Linf(0.1)
    ),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_whatever_would_leak_labels_is_refused_before_anything_is_sent(sealed, digits, leak):
    provider = Provider()
    with pytest.raises(UnsupportedError, match=r"'acme'.*guarantee"):
        LEAKS[leak](copy.deepcopy(sealed).on(bq.Simulator(), provider), digits)
    assert not provider.received


def test_a_local_defence_hardens_the_head_and_leaves_the_circuits(sealed, digits):
    threat, x, y = bq.Linf(0.12), digits.x_test, digits.y_test
    hardened = bq.train_split(digits, defense=bq.defenses.Adversarial(threat), epochs=10)
    before, after = (
        (m(bq.attacks.PGD()(m, x, y, threat)).argmax(1) == y).float().mean() for m in (sealed, hardened)
    )
    assert after > before
    assert all(map(torch.equal, hardened.expectations(x), sealed.expectations(x)))


def test_a_share_has_no_logits(sealed, digits):
    with pytest.raises(UnsupportedError, match="expectations"):
        sealed.shares[0](digits.x_test)


@pytest.mark.parametrize("head", ["kernel", "linear"])
def test_four_rows_are_enough(head):
    x, y = [[0.0, 1.0], [0.1, 0.9], [1.0, 0.0], [0.9, 0.2]], [0, 0, 1, 1]
    assert bq.train_split(bq.Dataset.from_arrays(x, y, x, y), head=head)(x).argmax(1).tolist() == y


def test_a_large_training_set_is_used_whole():
    x = torch.rand(6000, 3, generator=torch.manual_seed(0))
    y = ((x - 0.5).norm(dim=1) < 0.49).long()
    data = bq.Dataset.from_arrays(x[:5000], y[:5000], x[5000:], y[5000:])
    assert accuracy(bq.train_split(data), data) > 0.96


def test_working_in_blocks_changes_no_logit(sealed, digits, monkeypatch):
    monkeypatch.setattr(kernel_head, "_WIDTHS", (0.7,))  # the search would see other rows
    monkeypatch.setattr(kernel_head, "_RIDGES", (0.1,))
    monkeypatch.setattr(kernel_head, "_sharpness", lambda *_: 1.0)
    whole = copy.deepcopy(sealed).fit(digits)(digits.x_test)
    monkeypatch.setattr(kernel_head, "_BLOCK_ROWS", 50)
    torch.testing.assert_close(copy.deepcopy(sealed).fit(digits)(digits.x_test), whole, atol=1e-3, rtol=0)


def test_a_refit_needs_a_row_for_each_centre(sealed, digits):
    with pytest.raises(InputError, match="20 training rows"):
        sealed.fit(replace(digits, x_train=digits.x_train[:20], y_train=digits.y_train[:20]))
