"""Classical learners on one view of the rows. Each fits every run at once and predicts the test rows."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from bulwarq.split.kernel_head import gaussian_kernel, whitening
from bulwarq.theft.draws import Draws

Guesses = Iterator[tuple[str, Tensor]]  # a method's name, and classes [runs or 1, test rows]

_LANDMARKS = 128
_NEIGHBOURS = 10
_ALPHA = 0.95


def standardised(view: Tensor) -> Tensor:
    """Centre a view and give it a total variance of 1, keeping its shape in space."""
    view = view - view.mean(0)
    return view / view.square().sum(1).mean().sqrt().clamp_min(1e-12)


def best_class(scores: Tensor) -> Tensor:
    """Return the class with the top score, for scores [runs, classes, rows]."""
    return scores.max(1).indices


def ridge(features: Tensor, targets: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """Fit a batch of regressions, [fits, rows, width] to [fits, rows, outputs]. Return weights and biases."""
    mean, prior = features.mean(1, keepdim=True), targets.mean(1, keepdim=True)
    features, targets = features - mean, targets - prior
    wide = features.shape[2] > features.shape[1]
    gram = features @ features.mT if wide else features.mT @ features
    gram.diagonal(dim1=1, dim2=2).add_(strength)
    if wide:
        weights = features.mT @ torch.linalg.solve(gram, targets)
    else:
        weights = torch.linalg.solve(gram, features.mT @ targets)
    return weights, prior - mean @ weights


def probe_weights(features: Tensor, draws: Draws, strength: float) -> tuple[Tensor, Tensor]:
    """Regress each run's labels on the features. Return [runs, width, classes] and [runs, 1, classes]."""
    fits = [ridge(features[rows], draws.targets[rows], strength) for rows in draws.labelled]
    return torch.cat([weights for weights, _ in fits]), torch.cat([biases for _, biases in fits])


def probes(view: Tensor, draws: Draws) -> Guesses:
    """Supervised learners, linear and not, on a standardised view."""
    landmarks = view[:_LANDMARKS] * 0.7
    curved = gaussian_kernel(view * 0.7, landmarks) @ whitening(landmarks)
    for name, features, strength in (("linear probe", view, 0.3), ("kernel probe", curved, 0.1)):
        weights, biases = probe_weights(features, draws, strength)
        yield name, best_class(weights.mT @ features[draws.n_pool :].T + biases.mT)


def spreading(view: Tensor, draws: Draws) -> Guesses:
    """Label spreading (Zhou et al. 2004) on a nearest-neighbour graph, with every class given equal mass."""
    n_rows, n_neighbours = len(view), min(_NEIGHBOURS, len(view) - 1)
    distances = torch.addmm(view.square().sum(1), view, view.T, alpha=-2).fill_diagonal_(torch.inf)
    nearest = distances.topk(n_neighbours, largest=False, sorted=False).indices.flatten().numpy()
    starts = np.arange(n_rows + 1) * n_neighbours
    graph = sparse.csr_array((np.ones(len(nearest), np.float32), nearest, starts), (n_rows, n_rows))
    graph = graph + graph.T
    scale = sparse.diags_array(graph.sum(1) ** -0.5)
    graph = (scale @ graph @ scale * _ALPHA).astype(np.float32)
    columns, offsets, weights = map(torch.from_numpy, (graph.indices, graph.indptr[:-1], graph.data))
    spread = sources = draws.known.flatten(0, 1).T.contiguous()
    for step in range(1, 25):
        # This is graph @ spread, on wider vectors and more threads than SciPy uses.
        spread = F.embedding_bag(columns, spread, offsets, mode="sum", per_sample_weights=weights)
        spread += sources
        if step in (4, 24):
            scores = (spread[draws.n_pool :] / spread.sum(0).clamp_min(1e-12)).T
            yield f"label spreading ({step} steps)", best_class(scores.unflatten(0, (-1, draws.n_classes)))
