"""Attacks, each written once for every threat, and the judge that decides what they achieved."""

from bulwarq.attacks.apgd import APGD
from bulwarq.attacks.base import Attack
from bulwarq.attacks.boundary import Boundary
from bulwarq.attacks.judge import Judge
from bulwarq.attacks.local_unitary import LocalUnitary
from bulwarq.attacks.margin import Margin
from bulwarq.attacks.minimum_norm import MinimumNorm
from bulwarq.attacks.pgd import FGSM, PGD, ascend
from bulwarq.attacks.problem import Problem
from bulwarq.attacks.random_search import Noise, Square
from bulwarq.attacks.spsa import SPSA
from bulwarq.attacks.universal import Universal
from bulwarq.attacks.victim import Victim, examined
from bulwarq.models.model_state import frozen

__all__ = [
    "APGD",
    "FGSM",
    "PGD",
    "SPSA",
    "Attack",
    "Boundary",
    "Judge",
    "LocalUnitary",
    "Margin",
    "MinimumNorm",
    "Noise",
    "Problem",
    "Square",
    "Universal",
    "Victim",
    "ascend",
    "examined",
    "frozen",
]
