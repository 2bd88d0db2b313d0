import numpy as np
import pennylane as qml
import pytest
import torch

import bulwarq as bq
from bulwarq.data.scored_rows import repeated_rows
from bulwarq.data.spin_chains import CHAINS, fields

N = 8


def hamiltonian(name, h):
    if name == "ising":
        return qml.spin.transverse_ising("chain", [N], coupling=1.0, h=h, boundary_condition=True)
    return -qml.sum(*(qml.Z((i - 1) % N) @ qml.X(i) @ qml.Z((i + 1) % N) + h * qml.X(i) for i in range(N)))


@pytest.mark.parametrize("name", CHAINS)
def test_rows_are_the_ground_states_of_pennylanes_hamiltonian(name):
    data = bq.load_data(name)
    x, h = torch.cat([data.x_train, data.x_test]).numpy().astype(complex), fields()
    coupling, at_one = (hamiltonian(name, h).sparse_matrix(range(N)).toarray() for h in (0.0, 1.0))
    for row in h.argsort()[[0, 100, 300, 499, 500, 800, 999]]:
        matrix = (coupling + h[row] * (at_one - coupling)) / (1 + h[row])
        assert np.abs(matrix @ x[row] - np.linalg.eigvalsh(matrix)[0] * x[row]).max() < 1e-5
    # Free fermions give every energy. The cluster chain is two Ising chains of half the length.
    length = N if name == "ising" else N // 2
    k = (2 * np.arange(length) + 1) * np.pi / length
    exact = -N * np.sqrt(1 + h[:, None] ** 2 - 2 * h[:, None] * np.cos(k)).mean(1)
    energies = (x.conj() * (x @ coupling + h[:, None] * (x @ (at_one - coupling)))).sum(1)
    assert np.allclose(energies, exact, rtol=1e-5)
    assert (torch.cat([data.y_train, data.y_test]).numpy() == (h > 1)).all()
    assert np.allclose(x, x[:, ::-1])
    assert (x.real.sum(1) > 0).all()  # no solver chose the sign


@pytest.mark.parametrize("name", CHAINS)
def test_chains_are_balanced_repeatable_and_called_generated(name):
    data = bq.load_data(name)
    assert data.schema.states
    assert data.x_train.shape == (800, 256)
    assert data.y_test.bincount().tolist() == [100, 100]
    assert not repeated_rows(data).any()
    assert data.schema == bq.load_data(name, seed=3).schema
    audited = bq.data.load_audit_data(name, data.schema)
    assert torch.equal(audited.x_test, data.x_test)
    for each in (data, audited, bq.load_data(name, like=data.schema)):
        assert "generated" in each.notes[0]
