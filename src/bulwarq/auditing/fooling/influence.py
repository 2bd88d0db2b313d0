"""Whether a threat reaches the features that a model relies on. If not, robustness comes for free."""

import torch
from torch import Tensor, nn

from bulwarq.attacks import examined
from bulwarq.data import Dataset
from bulwarq.models.layers import is_table
from bulwarq.results.accuracy import class_mean
from bulwarq.threats import Threat

_SHUFFLED_ROWS, _MOST_SHUFFLES = 2000, 32
_MOST_CODES, _ROWS_TO_TELL = 4, 20


def movable_features(threat: Threat, data: Dataset) -> Tensor:
    """Return the mask of features that a threat from `for_model` can really change.

    It cannot where its step is zero or is lost in rounding. Nor can it where a column holds only a few
    values, as a flag or a code does, and the step is too short to go from one to another.
    """
    rows = data.x_test.flatten(1)
    if data.schema.states:
        return torch.full(rows.shape[1:], threat.eps > torch.finfo(rows.dtype).eps ** 2)
    lowest, highest = threat.around(rows).box
    movable = 2 * (lowest < highest).sum(0) > len(rows)
    seen = torch.cat([data.x_train.flatten(1), rows])
    if is_table(data.schema) and len(seen) >= _ROWS_TO_TELL:
        for feature, step in enumerate((threat.eps * threat.stretch).tolist()):
            few = len(seen[:_ROWS_TO_TELL, feature].unique()) <= _MOST_CODES  # spares sorting most columns
            if (
                few
                and 1 < len(values := seen[:, feature].unique()) <= _MOST_CODES
                and step < values.diff().min()
            ):
                movable[feature] = False
    return movable


def influence(model: nn.Module, data: Dataset, movable: Tensor, seed: int) -> float:
    """Return the fraction of its lead over chance that the model loses if `movable` features are shuffled.

    This is their joint permutation importance (Breiman 2001), on the mean accuracy over classes.
    """
    if not movable.any():
        return 0.0
    rows, y = data.x_test.flatten(1), data.y_test.cpu()
    if not ((rows != rows[0]).any(0) & ~movable).any():
        return 1.0
    n_shuffles = min(-(-_SHUFFLED_ROWS // len(rows)), _MOST_SHUFFLES)
    with examined(model, data.x_test, seed=seed) as victim:
        rows, movable = victim.rows, movable.to(victim.rows.device)
        shuffled = torch.cat(
            [rows[torch.randperm(len(rows))].where(movable, rows) for _ in range(n_shuffles)]
        )
        intact = class_mean(victim.predictions.cpu() == y, y)
        left = class_mean(victim.predict(shuffled).cpu() == y.repeat(n_shuffles), y.repeat(n_shuffles))
    lead = intact - 1 / len(y.unique())
    return min(max((intact - left) / lead, 0), 1) if lead > 0 else 1.0
