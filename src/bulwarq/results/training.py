"""The record of a training run."""

from bulwarq.results.base import Result


class History(Result):
    """The settings of a run, and one value per epoch for the loss and for whatever else was tracked."""

    epochs: int
    batch_size: int
    learning_rate: float
    loss: tuple[float, ...]
    tracked: dict[str, tuple[float, ...]]
    balanced: bool = False  # whether rare classes were drawn more often than they occur
    collapsed: bool | None = None  # whether it ended no better than a fixed answer; None if not checked
