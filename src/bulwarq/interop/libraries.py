"""Which library a model comes from. One that the user has not loaded is never loaded here."""

import sys
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.modules import Circuits, module_source
from bulwarq.interop.sources import Source
from bulwarq.interop.weights import named_tensors, store

_QISKIT_ML = "qiskit_machine_learning"


def source_of(thing: Any, weights: Any = None, rows: Tensor | None = None) -> Source:
    """Describe any model that `import_model` takes. A function needs some `rows`, to show what it runs on."""
    name = type(thing).__name__
    if _is_a(thing, "qiskit", "QuantumCircuit"):
        raise InputError(
            "A bare circuit does not say which parameters are inputs, or how it picks a class. Give the "
            "classifier around it, or use from_qiskit(circuit, inputs=, weights=, observables=)."
        )
    if _is_a(thing, _QISKIT_ML, "NeuralNetwork"):
        from bulwarq.interop.qiskit.source import qiskit_source

        return qiskit_source(thing, None, weights, None)
    if isinstance(thing, nn.Module) or is_estimator(thing):
        if weights is not None:
            raise InputError(f"A {name} holds its own weights, so it takes no weights=.")
        return _module_source(thing) if isinstance(thing, nn.Module) else _estimator_source(thing)
    if isinstance(thing, type) or not callable(thing):
        raise InputError(
            f"The model is {thing!r:.60}. Give a torch module, a fitted estimator or a function. "
            "bq.load reads a model file, and from_qasm an OpenQASM file."
        )
    if "pennylane" not in sys.modules:
        raise UnsupportedError("This function runs no circuit of PennyLane, so there is nothing to import.")
    from bulwarq.interop.jax.source import jax_source
    from bulwarq.interop.pennylane.source import function_source

    weights = {} if weights is None else weights
    in_jax = jax_source(thing, weights, rows) if sys.modules.get("jax") else None
    return in_jax or function_source(thing, weights, rows)


def is_estimator(thing: object) -> bool:
    """Say whether this is a classifier in the style of scikit-learn."""
    return not isinstance(thing, nn.Module | type) and callable(getattr(thing, "predict", None))


def _is_a(thing: object, package: str, *names: str) -> bool:
    """Say whether `thing` derives from a class of `package`, and if `names` are given, from one of them."""
    return any(
        cls.__module__.partition(".")[0] == package and (not names or cls.__name__ in names)
        for cls in type(thing).__mro__
    )


def _module_source(module: nn.Module) -> Source:
    if any(_is_a(part, "torchquantum") for part in module.modules()):
        raise UnsupportedError("It is written in TorchQuantum, and only PennyLane and Qiskit are read.")
    libraries: list[Circuits] = []
    if "pennylane" in sys.modules:
        from bulwarq.interop.pennylane.source import QNodes

        libraries.append(QNodes())
    if _QISKIT_ML in sys.modules:
        from bulwarq.interop.qiskit.source import Connectors

        libraries.append(Connectors())
    if not libraries:
        raise UnsupportedError(
            "This model runs no circuit through a QNode or Qiskit Machine Learning, so there is none to read."
        )
    return module_source(module, libraries)


def _estimator_source(estimator: Any) -> Source:
    try:
        return _known_estimator(estimator)
    except AttributeError as error:  # the readers know some private names, which a new version may drop
        raise UnsupportedError(
            f"This version of {type(estimator).__name__} cannot be read: {error}."
        ) from error


def _known_estimator(estimator: Any) -> Source:
    if _is_a(estimator, "sklearn", "Pipeline", "BaseSearchCV"):
        from bulwarq.interop.sklearn.pipelines import pipeline_source

        return pipeline_source(estimator, source_of)
    if _is_a(estimator, "sklearn", "SVC", "NuSVC") or _is_a(estimator, _QISKIT_ML, "PegasosQSVC"):
        from bulwarq.interop.sklearn.svm import svm_source

        return svm_source(estimator)
    if _is_a(estimator, _QISKIT_ML, "NeuralNetworkClassifier"):
        from bulwarq.interop.qiskit.classifiers import classifier_source

        return classifier_source(estimator)
    if _is_a(estimator, "squlearn", "QNNClassifier"):
        from bulwarq.interop.squlearn.networks import network_source

        return network_source(estimator)
    from bulwarq.interop.estimators import estimator_source

    return estimator_source(estimator)


def write_back(weights: Mapping[str, Tensor], target: object) -> None:
    """Put `weights` into a source, or into a function's dict. If one does not fit, none is."""
    if isinstance(target, MutableMapping):
        held, write = named_tensors(target), partial(store, target)
    elif isinstance(target, nn.Module) or is_estimator(target):
        source = source_of(target)
        held, write = source.weights, source.write_back  # type: ignore[assignment]
    else:
        raise InputError(
            f"A {type(target).__name__} holds no weights. Give write_back the dict that was weights=, or "
            "take the values from source_weights()."
        )
    if not weights or write is None:
        raise UnsupportedError(
            "This model's source has no trainable weights, so there is nothing to write back."
        )
    for name in {**weights, **held}:
        ours, theirs = (tuple(side[name].shape) if name in side else "absent" for side in (weights, held))
        if ours != theirs:
            raise InputError(
                f"The weight {name!r} is {ours} in the import and {theirs} in this {type(target).__name__}. "
                "Give the model that was imported."
            )
    write(weights)
