"""Training on noisy inputs."""

from dataclasses import KW_ONLY, dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from bulwarq.arguments.settings import check_fields
from bulwarq.arguments.tensors import ArrayLike
from bulwarq.errors import UnsupportedError
from bulwarq.threats import L2
from bulwarq.training import Objective


@dataclass(frozen=True, eq=False)
class GaussianNoise(Objective):
    """Cross-entropy on inputs with fresh noise, as randomised smoothing needs (arXiv:1902.02918).

    `sigma` is in input units, times `scale` for each feature. The noise is not clipped to the bounds,
    and it spares the features that no attacker can reach.
    """

    name = "gaussian-noise"
    sigma: NonNegativeFloat
    _: KW_ONLY
    scale: ArrayLike | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, model: nn.Module, x: Tensor) -> None:
        self._deviations(model, x)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        return super().__call__(model, x + self._deviations(model, x) * torch.randn_like(x), y)

    def _deviations(self, model: nn.Module, x: Tensor) -> Tensor:
        if x.is_complex():
            raise UnsupportedError(
                "These inputs are quantum states, and Gaussian noise would take them off the unit sphere. "
                "Use Adversarial or Trades, with a threat such as Infidelity(0.05)."
            )
        stretch = L2(self.sigma, bounds=None, scale=self.scale).for_model(model, x[:0]).stretch
        return self.sigma * stretch.view(x.shape[1:])
