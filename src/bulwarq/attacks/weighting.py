"""How much each row of a batch counts."""

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.tensors import ArrayLike, as_tensor
from bulwarq.errors import InputError
from bulwarq.results.accuracy import Weighting


def weighting_of(rows: Tensor, weights: ArrayLike = None) -> Weighting:
    """Weigh flat rows. Copies of a row count once as evidence, by Kish's effective sample size."""
    given = torch.ones(len(rows)) if weights is None else as_tensor(weights, "weights").detach().cpu()
    if given.shape != (len(rows),) or not (given.isfinite() & (given > 0)).all():
        raise InputError(f"weights must hold one positive number for each of {len(rows)} rows.")
    given = given.double() / given.double().mean()
    values = np.ascontiguousarray(rows.detach().cpu().double().numpy() + 0.0)  # with one kind of zero
    groups = np.unique(values.view(f"V{values[0].nbytes}")[:, 0], return_inverse=True)[1]
    effective = float(len(rows) ** 2 / torch.from_numpy(groups).bincount(given).square().sum())
    return Weighting(
        weights=None if weights is None else given,
        effective_rows=None if effective > len(rows) - 1e-6 else effective,
    )
