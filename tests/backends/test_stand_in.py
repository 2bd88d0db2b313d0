import torch

import bulwarq as bq
from bulwarq.backends.base import StandIn


def test_a_stand_in_sees_a_models_request_and_its_answer_reaches_the_head():
    class Ones(StandIn):
        def answer(self, circuit, angles, observables, state):
            self.seen = circuit, angles.shape, observables, state
            return torch.ones(len(angles), len(observables))

    data, ones = bq.load_data("iris"), Ones()
    model = bq.models.hybrid(data, n_qubits=2, n_layers=1)
    logits = model.on(ones)(data.x_test[:3])
    assert ones.seen == (model.circuit, (3, model.circuit.n_slots), model.observables, None)
    assert torch.equal(logits, model.head(torch.ones(3, len(model.observables))))
