"""How far an attack moved each column, in the column's own units."""

from typing import TYPE_CHECKING

from bulwarq.arguments.tensors import ArrayLike, as_tensor
from bulwarq.data.schema import Schema, check_schema
from bulwarq.errors import InputError

if TYPE_CHECKING:
    from bulwarq.results.audit import Move


def column_moves(schema: Schema, x: ArrayLike, adversarial: ArrayLike) -> tuple["Move", ...]:
    """Compare rows with their attacked copies, column by column. A text column counts once.

    Sizes are absolute, and averaged over all the rows given.
    """
    from bulwarq.results.audit import Move  # which would slow every first prediction

    check_schema(schema)
    x, moved = as_tensor(x, "x").detach(), as_tensor(adversarial, "adversarial").detach()
    if x.shape[:1] != moved.shape[:1] or {x.shape[1:].numel(), moved.shape[1:].numel()} != {
        schema.n_features
    }:
        raise InputError(
            f"x has shape {tuple(x.shape)} and adversarial {tuple(moved.shape)}. Both need the same rows, "
            f"of {schema.n_features} features."
        )
    steps = (moved.reshape(-1, schema.n_features).double() - x.reshape(-1, schema.n_features)).abs()
    if not len(steps):
        steps = steps.new_zeros(1, schema.n_features)
    names = schema.feature_names or [f"feature {feature}" for feature in range(schema.n_features)]
    columns = [(column.name, column.categories) for column in schema.columns if not schema.source_shape] or [
        (name, ()) for name in names
    ]
    moves, start, fixed = [], 0, set(schema.fixed_features)
    for name, categories in columns:
        sizes = steps[:, start : start + (len(categories) or 1)].amax(1)
        span = schema.ranges[1][start] - schema.ranges[0][start] if schema.ranges and not categories else None
        mean, largest, fraction = float(sizes.mean()), float(sizes.max()), float((sizes > 0).double().mean())
        moves.append(
            Move(name=name, mean=mean, largest=largest, share_moved=fraction, span=span, fixed=start in fixed)
        )
        start += len(categories) or 1
    return tuple(moves)
