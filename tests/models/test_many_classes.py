import pytest
import torch

import bulwarq as bq
from bulwarq.circuits import z_on_each
from bulwarq.models.encoded import angle_encoding
from tests.small_data import accuracy, blobs


@pytest.mark.parametrize("kind", ["reuploading", "amplitude", "hybrid", "sealed", "stiq"])
def test_default_models_tell_forty_classes_apart_and_reload(kind, tmp_path):
    data = blobs((20,), n_classes=40, n_rows=400)
    if kind in ("sealed", "stiq"):
        model = bq.train_split(data, kind, epochs=30 if kind == "stiq" else None)
    else:
        model = getattr(bq.models, kind)(data)
        bq.train(model, data, epochs=20)
    assert accuracy(model, data.x_test, data.y_test) > 0.95
    bq.save(model, tmp_path / "model.bwq")
    assert torch.equal(bq.load(tmp_path / "model.bwq")(data.x_test), model(data.x_test))


@pytest.mark.parametrize(("kind", "n_qubits"), [("reuploading", 8), ("amplitude", 8), ("hybrid", 4)])
def test_ten_classes_are_read_from_z_on_each_qubit(kind, n_qubits):
    assert getattr(bq.models, kind)(blobs(n_classes=10)).observables == z_on_each(n_qubits)


def test_a_stored_layout_that_names_no_strings_has_z_on_each_qubit():
    model = bq.models.reuploading(blobs(n_classes=12))
    stored = model.Config(**model.config.model_dump(exclude={"n_strings"}))
    assert type(model)(model.schema, stored).observables == z_on_each(6)


@pytest.mark.parametrize(("encoding", "rank"), [("rz", 8), ("rz-cnot", 16)])
def test_entangling_makes_room_for_more_than_two_features_per_qubit(encoding, rank):
    circuit = angle_encoding(4, 16, encoding)

    def density(angles):
        state = bq.Simulator(engine="portable").states(circuit, angles[None])[0]
        return torch.view_as_real(state.outer(state.conj())).flatten()

    angles = torch.rand(16, generator=torch.manual_seed(0), dtype=torch.float64)
    assert torch.linalg.matrix_rank(torch.func.jacrev(density)(angles), rtol=1e-9) == rank
