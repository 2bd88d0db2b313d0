"""Running the model on a batch, and the status that each kind of failure gets."""

import logging

import torch
from starlette.exceptions import HTTPException

from bulwarq.backends.device import Device
from bulwarq.errors import BackendError, BulwarqError, LimitError, RowError
from bulwarq.models.base import Classifier
from bulwarq.models.model_state import backends_of
from bulwarq.serve.batches import Rows

_log = logging.getLogger("bulwarq.serve")

# A client learns that a backend failed, but not which, or why: that goes to the owner's log.
_FAILURES = {
    BackendError: (502, "A quantum provider failed, so there is no answer. Try again later."),
    LimitError: (503, "The service has run out of shots or memory."),
    Exception: (500, "The model failed on this query."),
}


@torch.no_grad()
def probabilities(model: Classifier, rows: Rows) -> Rows:
    """Return each row's probabilities, or NaN if it overflows. Only a `RowError` reaches the client."""
    try:
        output = model(rows).cpu().reshape(len(rows), -1)
        return model.outputs.probabilities(output).where(output.isfinite().all(1, True), torch.nan).numpy()
    except RowError:
        raise
    except Exception as error:
        # No traceback: a provider's own message can quote a request, credentials and all.
        _log.error("A batch failed: %s", error if isinstance(error, BulwarqError) else type(error).__name__)
        raise HTTPException(*next(v for kind, v in _FAILURES.items() if isinstance(error, kind))) from None
    finally:
        for backend in backends_of(model):
            if isinstance(backend, Device):
                backend.finish()  # a service never resumes, so its shares' outputs need not stay on disk
