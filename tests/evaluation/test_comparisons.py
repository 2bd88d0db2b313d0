import pytest
import torch
import torch.nn.functional as F

import bulwarq as bq
from bulwarq.evaluation import state_fidelity
from tests.small_data import blobs
from tests.toy_models import Wrapped, limited, linear_task


def test_rows_of_the_transfer_matrix_are_sources_and_columns_are_victims():
    (first, x, y), second = linear_task(), linear_task(seed=1)[0]
    models = {"own": first, "blend": Wrapped(lambda rows: first(rows) + second(rows) / 2, first, second)}
    threat, attack = bq.Linf(0.1, bounds=(0, 1)), bq.attacks.FGSM()
    result = bq.transfer_matrix(models, x, y, threat, attack=attack)

    def scores(inputs):
        return tuple(float((model(inputs).argmax(1) == y).double().mean()) for model in models.values())

    assert result.names == ("own", "blend")
    assert result.clean_accuracy == scores(x)
    assert result.accuracy == tuple(scores(attack(model, x, y, threat)) for model in models.values())
    assert result.accuracy[0][1] != result.accuracy[1][0]


def test_a_transfer_matrix_needs_models_under_one_threat():
    (bounded, x, y), free = linear_task(), linear_task()[0]
    bounded = limited(bounded, (0, 1))
    with pytest.raises(bq.BulwarqError, match="differ in their bounds"):
        bq.transfer_matrix([bounded, free], x, y, bq.Linf(0.1))
    with pytest.raises(bq.BulwarqError, match="empty"):
        bq.transfer_matrix({}, x, y, bq.Linf(0.1))
    with pytest.raises(bq.BulwarqError, match="list of models"):
        bq.transfer_matrix(free, x, y, bq.Linf(0.1))
    with pytest.raises(bq.BulwarqError, match="attack is 'pgd'"):
        bq.transfer_matrix([free], x, y, bq.Linf(0.1), attack="pgd")


def test_amplitude_models_report_the_squared_cosine_of_their_inputs():
    data = bq.load_data("digits")
    model, x = bq.models.amplitude(data, n_qubits=6, n_layers=2, init_scale=3), data.x_test[:10]
    result = bq.evaluate(model, x, model(x).argmax(1), bq.Linf(0.1))
    cosine = F.cosine_similarity(x.flatten(1), result.adversarial.flatten(1))
    assert torch.allclose(result.fidelity, cosine.square(), atol=1e-5)
    assert result.fidelity.max() < 0.999
    with pytest.raises(bq.BulwarqError, match="no single state"):
        state_fidelity(linear_task()[0], x, x)


def test_models_that_order_their_classes_differently_are_not_compared():
    sets = [blobs(class_names=list(order)) for order in ("abc", "bac")]
    models = [bq.models.fourier(data) for data in sets]
    with pytest.raises(bq.BulwarqError, match="one y cannot score both"):
        bq.transfer_matrix(models, sets[0].x_test, sets[0].y_test, bq.Linf(0.1))
