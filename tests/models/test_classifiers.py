from dataclasses import replace

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bulwarq as bq
from bulwarq.errors import InputError, LimitError
from tests.small_data import accuracy, blobs

IMAGES = blobs((8, 8), bounds=(0, 1))
BUILDERS = [bq.models.reuploading, bq.models.amplitude, bq.models.convnet, bq.models.fourier]


def in_pennylane(angles, n_qubits, n_classes, amplitudes=None):
    @qml.qnode(qml.device("default.qubit"))
    def circuit():
        if amplitudes is not None:
            qml.AmplitudeEmbedding(amplitudes, range(n_qubits), normalize=True)
        qml.StronglyEntanglingLayers(angles.view(-1, n_qubits, 3), range(n_qubits))
        return [qml.expval(qml.Z(qubit)) for qubit in range(n_classes)]

    return torch.stack(circuit())


def test_reuploading_is_the_circuit_of_the_tutorial():
    data = blobs((4, 3), bounds=(0, 1))
    model = bq.models.reuploading(data, n_qubits=4, n_layers=3, logit_scale=1, init_scale=2).double()
    x = data.x_test[0].double().flatten().requires_grad_()
    ours, theirs = model(x[None])[0], in_pennylane(model.weight * torch.hstack([x] * 3) + model.bias, 4, 3)
    torch.testing.assert_close(ours, theirs)
    inputs = x, model.weight, model.bias
    torch.testing.assert_close(torch.autograd.grad(ours[1], inputs), torch.autograd.grad(theirs[1], inputs))


def test_amplitude_is_the_circuit_of_the_paper():
    model = bq.models.amplitude(IMAGES, n_layers=2, logit_scale=1, init_scale=2).double()
    x = IMAGES.x_test[0].double().flatten()
    torch.testing.assert_close(model(x[None])[0], in_pennylane(model.weight, 6, 3, x))


def test_sizes_are_those_of_the_paper():
    data = blobs((16, 16), n_classes=4, bounds=(0, 1))
    assert [sum(w.numel() for w in build(data).parameters()) for build in BUILDERS] == [1536, 768, 1024, 8448]


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 3))
def test_every_feature_reaches_an_angle_and_every_angle_a_feature(n_features, n_qubits, n_layers):
    model = bq.models.reuploading(blobs((n_features,)), n_qubits=n_qubits, n_layers=n_layers)
    slopes = torch.autograd.functional.jacobian(lambda x: model.angles(x[None])[0], torch.zeros(n_features))
    assert slopes.any(0).all()
    assert slopes.any(1).all()
    for weights in (model.encoding_weights(), bq.models.QuantumClassifier.encoding_weights(model)):
        torch.testing.assert_close(weights.norm(dim=0), slopes.norm(dim=1))


@pytest.mark.parametrize("build", BUILDERS)
def test_any_batch_equals_a_loop_over_its_rows(build):
    model, x = build(IMAGES), IMAGES.x_test[:7]
    expected = torch.cat([model(row[None]) for row in x])
    for form in (x, x.flatten(1), x[:, None], x.double().numpy()):
        torch.testing.assert_close(model(form), expected, atol=1e-4, rtol=0)
    assert model(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(8, 8), r"shape \(8, 8\).*\(rows, 8, 8\)"),
        (torch.ones(2, 63), r"shape \(2, 63\)"),
        (torch.ones(2, 64, dtype=torch.complex64), "complex64"),
        (torch.ones(3, 64).index_fill(0, torch.tensor(2), torch.nan), "row 2"),
        (np.full((1, 64), 1e300), "infinite"),
        ([["a"] * 64], "numbers"),
    ],
)
def test_bad_input_is_refused(build, x, message):
    with pytest.raises(InputError, match=message):
        build(IMAGES)(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bq.models.reuploading(IMAGES, n_qubits=0, n_layers=10**6), "n_qubits is 0.*n_layers is"),
        (lambda: bq.models.amplitude(IMAGES, n_qubits=5), "at least 6 qubits"),
        (lambda: bq.models.convnet(blobs()), "Use fourier"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("build", BUILDERS)
def test_defaults_learn_more_classes_than_qubits_from_colour_images_without_bounds(build):
    data = blobs((3, 8, 8), n_classes=10, n_rows=160)
    data = bq.Dataset.from_arrays(255 * data.x_train, data.y_train, 255 * data.x_test, data.y_test)
    model = build(data)
    bq.train(model, data, epochs=15)
    assert accuracy(model, data.x_test, data.y_test) > 0.95


@pytest.mark.parametrize("build", [bq.models.reuploading, bq.models.amplitude, bq.models.fourier])
def test_a_table_is_learned_whatever_its_units(build):
    iris = bq.load_data("iris")
    units = torch.tensor([1e-4, 1, 1e6, 1])
    train, test = (
        torch.cat([x * units, torch.full((len(x), 1), 0.1)], 1) for x in (iris.x_train, iris.x_test)
    )
    data = bq.Dataset.from_arrays(train, iris.y_train, test, iris.y_test)
    model = build(data)
    bq.train(model, data)
    assert accuracy(model, test, data.y_test) >= 0.9


def test_amplitude_tells_opposite_rows_apart_and_takes_a_blank_image():
    x = torch.tensor([[1.0, 2, 3, 4], [-1, -2, -3, -4]])
    model = bq.models.amplitude(bq.Dataset.from_arrays(x, [0, 1], x, [0, 1]), init_scale=3)
    assert not torch.allclose(*model(x), atol=0.1)
    blank = replace(IMAGES, x_train=IMAGES.x_train.index_fill(0, torch.tensor(5), 0))
    assert bq.models.amplitude(blank)(blank.x_train).isfinite().all()
    with pytest.raises(InputError, match=r"row 5 .* n_qubits=7"):
        bq.models.amplitude(blank, n_qubits=6)


def test_a_view_shares_the_weights_but_not_the_backend():
    model = bq.models.reuploading(blobs(), n_layers=1)
    view = model.on(bq.Simulator(shots=8, seed=0))
    assert view.weight is model.weight
    assert (model.backend.shots, view.backend.shots) == (None, 8)
    with pytest.raises(InputError, match="str is not a Bulwarq backend"):
        model.on("aer")
    with pytest.raises(InputError, match="not a Bulwarq backend"):
        model.on(bq.Simulator)


@pytest.mark.parametrize("kind", ["reuploading", "amplitude", "convnet", "fourier"])
def test_a_name_in_place_of_the_data_is_refused(kind):
    with pytest.raises(InputError, match="data is a str"):
        getattr(bq.models, kind)("iris")


@pytest.mark.parametrize("build", [*BUILDERS, bq.models.hybrid, bq.train_split])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": IMAGES.x_train[:0], "y_train": IMAGES.y_train[:0]}, "0 training rows"),
        ({"x_train": IMAGES.x_train.index_fill(0, torch.tensor(3), torch.nan)}, "row 3"),
        ({"y_train": IMAGES.y_train + 3}, "from 0 to 2"),
    ],
)
def test_nothing_is_fitted_to_unsound_training_rows(build, changes, message):
    with pytest.raises(InputError, match=message):
        build(replace(IMAGES, **changes))


def test_sizes_beyond_memory_are_refused():
    with pytest.raises(InputError, match="n_frequencies"):
        bq.models.fourier(IMAGES, n_frequencies=10**12)
    with pytest.raises(LimitError, match="32 qubits"):
        bq.models.amplitude(IMAGES, n_qubits=32, n_layers=1)(IMAGES.x_test)


def test_a_model_is_no_backend():
    model = bq.models.reuploading(blobs())
    with pytest.raises(InputError, match="not a Bulwarq backend"):
        model.on(model)


def test_a_loss_refuses_labels_that_name_no_class():
    data = blobs()
    model = bq.train_split(data, "stiq", epochs=1)
    for label in (3, -100):  # torch would skip the row of the second
        with pytest.raises(InputError, match=f"y is {label} in row 1"):
            model.loss(data.x_train[:2], [0, label])
