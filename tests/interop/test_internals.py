"""The methods that an import patches, and the private names that we read, are still there."""

import inspect
from pkgutil import resolve_name

import pennylane as qml
import pytest

from bulwarq.interop.pennylane.internals import is_traced_twice

PATCHED = {
    "pennylane:QNode.__call__": "self args kwargs",
    "pennylane.capture:CaptureMeta.__call__": "args kwargs",
    "pennylane:math.is_abstract": "tensor like",
    "pennylane.templates.state_preparations:mottonen._get_alpha_y": "a n k",
    "pennylane:StatePrep._preprocess": "state wires pad_with normalize validate_norm",
    "qiskit_machine_learning.connectors:TorchConnector.forward": "self input_data",
}


@pytest.mark.parametrize("name", PATCHED)
def test_the_patched_method_is_still_there(name):
    owner, _, method = name.rpartition(".")
    assert method in vars(resolve_name(owner))
    assert list(inspect.signature(resolve_name(name)).parameters) == PATCHED[name].split()


def test_autograd_still_nests_its_boxes_under_value_and_trace():
    def cube(x):
        seen.append(is_traced_twice(x))
        return x**3

    seen, x = [], qml.numpy.array(1.0)
    qml.grad(cube)(x)
    qml.grad(qml.grad(cube))(x)
    assert seen == [False, True]
