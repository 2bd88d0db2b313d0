"""Fitting a model's weights."""

from bulwarq.training.collapse import check_learned
from bulwarq.training.loop import train
from bulwarq.training.objective import Objective, Penalty
from bulwarq.training.optimizers import Adam

__all__ = ["Adam", "Objective", "Penalty", "check_learned", "train"]
