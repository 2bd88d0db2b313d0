"""Every method of PennyLane that an import patches, and every private name that we read.

`tests/interop/test_internals.py` fails under the name of any that an upgrade removes or changes.
"""

from functools import partial
from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.interop.patches import patched

with needs_extra("pennylane"):
    import pennylane as qml

patched_qnode_call = partial(patched, qml.QNode, "__call__")
patched_execute = partial(patched, qml, "execute")
patched_construction = partial(patched, qml.capture.CaptureMeta, "__call__")  # of operators and measurements
patched_is_abstract = partial(patched, qml.math, "is_abstract")
patched_mottonen_angles = partial(patched, qml.templates.state_preparations.mottonen, "_get_alpha_y")
patched_state_preparation = partial(patched, qml.StatePrep, "_preprocess")


def is_traced_twice(parameter: Any) -> bool:
    """Say whether autograd is taking a second derivative, of which a VJP would silently give only a part."""
    return hasattr(getattr(parameter, "_value", None), "_trace")
