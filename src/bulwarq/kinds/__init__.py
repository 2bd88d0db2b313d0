"""The kinds of model, and making a model again from its recipe."""

from bulwarq.kinds.table import KINDS, Kind, trainable_kinds

__all__ = ["KINDS", "Kind", "trainable_kinds"]
