"""Refusing a training run that would spend a backend's budget and stop halfway."""

from collections import defaultdict

from bulwarq.backends.device import Device
from bulwarq.backends.jobs import Cost
from bulwarq.errors import LimitError
from bulwarq.models.encoded import CALIBRATION_ROWS
from bulwarq.split.base import SplitModel


def check_budgets(model: SplitModel, n_rows: int, epochs: int | None) -> None:
    """Count the least that each backend will be sent: `epochs` with gradients, or if None one plain pass."""
    needed: dict[Device, Cost] = defaultdict(Cost)
    for share in model.shares:
        if isinstance(backend := share.backend, Device):
            if epochs is None:
                needed[backend] += backend.cost(share.circuit, n_rows, share.observables)
                continue
            needed[backend] += backend.cost(
                share.circuit, n_rows * epochs, share.observables, wrt=share.weight_slots
            )
            if backend.noisy:
                needed[backend] += backend.cost(
                    share.circuit, min(n_rows, CALIBRATION_ROWS), share.observables
                )
    for backend, cost in needed.items():
        if backend.budget is not None and cost.shots > (left := backend.budget - backend.spent.shots):
            cheaper = "rows or shots" if epochs is None else "epochs, gradient='spsa', or a sealed model"
            raise LimitError(
                f"Training needs at least {cost.circuits:,} circuits and {cost.shots:,} shots on "
                f"{backend.device}, which has {left:,} shots of its budget left. Nothing was sent. "
                f"Raise the budget, or use fewer {cheaper}."
            )
