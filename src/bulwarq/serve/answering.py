"""Running the model on a batch, and the status that each kind of failure gets."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from starlette.exceptions import HTTPException
from torch import Tensor

from bulwarq.backends import Simulator
from bulwarq.backends.base import check_inputs
from bulwarq.backends.device import Device
from bulwarq.circuits import Circuit
from bulwarq.errors import BackendError, BulwarqError, InputError, LimitError
from bulwarq.models.base import Classifier
from bulwarq.models.outputs import class_probabilities
from bulwarq.models.quantum import QuantumClassifier
from bulwarq.models.running import backends_of
from bulwarq.models.split import SplitModel
from bulwarq.serve.batching import Rows
from bulwarq.tensors import ArrayLike, unit_rows

_log = logging.getLogger("bulwarq.serve")

# A client learns that a backend failed, but not which, or why: that goes to the owner's log.
_FAILURES = {
    BackendError: (502, "A quantum provider failed, so there is no answer. Try again later."),
    LimitError: (503, "The service has run out of shots or memory."),
    Exception: (500, "The model failed on this query."),
}


class _Idle(Simulator):
    """Checks its inputs as every backend does, and runs nothing."""

    def expectations(
        self, circuit: Circuit, angles: ArrayLike, observables: Sequence[str], **options: Any
    ) -> Tensor:
        checked, start = check_inputs(circuit, angles, **options)
        if start is not None:
            unit_rows(start)
        return checked.new_zeros(len(checked), len(observables))


@torch.no_grad()
def probabilities(model: Classifier, rows: Rows) -> Rows:
    """Return each row's probabilities, or NaN if it overflows. An `InputError` is the fault of a row."""
    try:
        output = model(rows).cpu()
        # A row that overflows must not change how its neighbours' outputs are read.
        finite = output.reshape(len(rows), -1).isfinite().all(1)
        values = torch.full((len(rows), len(model.class_names)), torch.nan, dtype=torch.float64)
        return values.index_put_((finite,), class_probabilities(output[finite])).numpy()
    except Exception as error:
        if isinstance(error, InputError):
            # The owner's mistakes, such as too few rates, are input errors too, but need a real backend.
            (model.on(_Idle()) if isinstance(model, QuantumClassifier | SplitModel) else model)(rows)
        # No traceback: a provider's own message can quote a request, credentials and all.
        _log.error("A batch failed: %s", error if isinstance(error, BulwarqError) else type(error).__name__)
        raise HTTPException(*next(v for kind, v in _FAILURES.items() if isinstance(error, kind))) from None
    finally:
        for backend in backends_of(model):
            if isinstance(backend, Device):
                backend.finish()  # a service never resumes, so its shares' outputs need not stay on disk
