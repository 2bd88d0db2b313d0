"""States through the audit, its page and its JSON."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bulwarq as bq
from bulwarq.auditing import Audit, relative_threat
from bulwarq.errors import InputError
from bulwarq.report import states
from tests.small_data import clustered_states


@pytest.fixture(scope="module")
def data():
    return clustered_states()


@pytest.fixture(scope="module")
def audit(data):
    model = bq.models.amplitude(data, n_layers=3)
    bq.train(model, data, epochs=15, progress=False)
    return bq.audit(model, data, progress=False)


def test_the_default_threat_is_an_infidelity_and_the_verdict_says_so(audit, data):
    assert (audit.evaluation.threat.norm, audit.evaluation.threat.eps) == ("infidelity", 0.05)
    assert "a fidelity of at least 0.95 with the true state" in str(audit)
    assert audit.robustness.influence == 1
    assert "does not cover states" in audit.no_theft
    with pytest.raises(InputError, match=r"quantum states\. Choose 'infidelity'"):
        relative_threat(data.schema, 0.1, "l2")
    with pytest.raises(InputError, match="real features"):
        relative_threat(bq.load_data("iris").schema, 0.1, "infidelity")


def test_complex_rows_read_back_exactly_and_give_the_same_page(audit, data):
    again = Audit.model_validate_json(audit.model_dump_json())
    assert again.evaluation.adversarial.equal(audit.evaluation.adversarial)
    assert again.robustness.examples
    for example in again.robustness.examples:
        assert example.original.equal(data.x_test[example.row])
    page = again.html()
    assert page == audit.html()
    assert "What the attacks do to a state" in audit._repr_html_()
    assert "a state of 3 qubits" in page


@pytest.mark.parametrize("letters", ["X", "Y", "Z", "XY", "ZXY"])
def test_expectations_along_the_chain_are_pennylanes(letters):
    qml = pytest.importorskip("pennylane")
    state = F.normalize(
        torch.randn(16, dtype=torch.cdouble, generator=torch.Generator().manual_seed(0)), dim=0
    )

    @qml.qnode(qml.device("default.qubit", wires=4))
    def measured():
        qml.StatePrep(state.numpy(), range(4))
        words = (dict(enumerate(letters, first)) for first in range(5 - len(letters)))
        return [qml.expval(qml.pauli.PauliWord(word).operation()) for word in words]

    np.testing.assert_allclose(states.along_chain(state.numpy(), letters), measured(), atol=1e-12)


@pytest.mark.parametrize("n_qubits", [1, 2, 4])
def test_the_figure_ignores_global_phases(n_qubits):
    before, after = torch.randn(
        2, 2**n_qubits, dtype=torch.cdouble, generator=torch.Generator().manual_seed(1)
    )

    def drawn(figure):
        lines = [value for axes in figure.axes for line in axes.lines for value in line.get_ydata()]
        return lines + [bar.get_width() for bar in figure.axes[2].patches]

    turned = before * np.exp(0.7j), after * np.exp(-2j)
    assert drawn(states.change_figure(*turned)) == pytest.approx(drawn(states.change_figure(before, after)))
    assert states.fidelity(*turned) == pytest.approx(states.fidelity(before, after))
    assert states.fidelity(before, turned[0]) == pytest.approx(1)
