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
    pairs = {
        "Class": (_class_names(ours, theirs), _class_names(theirs, ours)),
        "Feature": (_unless_numbered(ours.feature_names), _unless_numbered(theirs.feature_names)),
    }
    for what, names in pairs.items():
        for i, (mine, other) in enumerate(zip(*names, strict=False)):
            if mine != other:
                raise InputError(
                    f"{what} {i} is {other!r} in the data but {mine!r} in the model. Give data with the "
                    "model's names in its order, or build a new model from this data."
                )


def _class_names(schema: Schema, other: Schema) -> tuple[str, ...]:
    """Classes 0, 1, ... stand in for any names, unless they were read from a source, as digits are."""
    read = schema.splits and schema.ranges and all(map(str.isdigit, other.class_names))
    return schema.class_names if read else _unless_numbered(schema.class_names)


def _unless_numbered(names: tuple[str, ...] | None) -> tuple[str, ...]:
    return names if names and names != tuple(map(str, range(len(names)))) else ()
