"""Whether a model and a data set belong together."""

from torch import Tensor, nn

from bulwarq.data import Dataset, Schema
from bulwarq.errors import InputError
from bulwarq.models.base import Classifier, check_training_rows


def check_trainable(model: nn.Module, data: Dataset) -> Tensor:
    """Refuse a model that cannot learn from `data`. Return a weight, for its type and device."""
    if not isinstance(model, nn.Module) or not isinstance(data, Dataset):
        raise InputError(
            f"train takes a torch module and a Dataset, not a {type(model).__name__} and a "
            f"{type(data).__name__}. Use load_data, or Dataset.from_arrays for arrays."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("This model has lazy layers with no weights yet. Run it on a batch first.")
    weight = next((w.detach().real for w in model.parameters() if w.requires_grad), None)
    if weight is None:
        raise InputError("This model has no weights that require a gradient, so there is nothing to train.")
    check_training_rows(data)
    if isinstance(model, Classifier):
        check_schema(model.schema, data.schema)
    return weight


def check_schema(ours: Schema, theirs: Schema) -> None:
    """Refuse data whose schema, `theirs`, has other inputs or classes than the model has."""
    shapes_fit = theirs.input_shape in (ours.input_shape, (1, *ours.input_shape), (ours.n_features,))
    if not shapes_fit or ours.n_classes != theirs.n_classes:
        raise InputError(
            f"The data has inputs of shape {theirs.input_shape} and {theirs.n_classes} classes, but the "
            f"model takes {ours.input_shape} and has {ours.n_classes}. Build the model from this data."
        )
    for what, *names in (
        ("Class", ours.class_names, theirs.class_names),
        ("Feature", ours.feature_names, theirs.feature_names),
    ):
        named = [side for side in names if side and side != tuple(map(str, range(len(side))))]
        for i, (mine, other) in enumerate(zip(*named, strict=True) if len(named) == 2 else ()):
            if mine != other:
                raise InputError(
                    f"{what} {i} is {other!r} in the data but {mine!r} in the model. Give data with the "
                    "model's names in its order, or build a new model from this data."
                )
