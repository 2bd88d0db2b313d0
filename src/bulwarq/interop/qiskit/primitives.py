"""What an import must know of a user's sampler or estimator: where it runs, its shots and its noise."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.errors import UnsupportedError
from bulwarq.interop.patches import patched

with needs_extra("qiskit"):
    from qiskit.primitives import StatevectorEstimator, StatevectorSampler

STATEVECTOR_PRIMITIVES = StatevectorSampler, StatevectorEstimator

_RUNTIME_SHOTS = 4096  # what IBM's primitives take unless they are told
_NOISE_SETTINGS = (
    *("_backend.options.noise_model", "options.simulator.noise_model", "_backend._noise_info"),
    *("readout_err", "original_device"),  # of a PennyLane device, and of one that add_noise has wrapped
)


def is_remote(primitive: Any) -> bool:
    """One that is not known to be local counts as remote."""
    if isinstance(primitive, STATEVECTOR_PRIMITIVES):
        return False
    from bulwarq.backends.qiskit_service import LOCAL_BACKENDS  # which takes seconds to import

    return not isinstance(_setting(primitive, "_backend"), LOCAL_BACKENDS)


def shots_of(primitive: Any, precision: float | None = None) -> int | None:
    """Return a sampler's shots, or 1 / precision^2 for an estimator. None means exact values."""
    if is_exact(primitive):
        return None
    if precision is None:
        if shots := _number(primitive, "default_shots"):
            return int(shots)
        precision = _number(primitive, "default_precision")
    if precision is None:
        return _RUNTIME_SHOTS if type(primitive).__module__.startswith("qiskit_ibm_runtime") else None
    return max(1, round(precision**-2)) if precision >= 1e-6 else None


def is_exact(primitive: Any) -> bool:
    """The default primitives of Qiskit Machine Learning ignore shots and precision."""
    return bool(_setting(primitive, "_exact_mode"))


def adds_gaussian_noise(estimator: Any) -> bool:
    """A simulating estimator takes no shots, but adds noise of its precision to each exact value."""
    return isinstance(estimator, StatevectorEstimator) or type(estimator).__module__.startswith("qiskit_aer.")


def check_noiseless(primitive: Any) -> None:
    """Refuse simulated noise, since an exact import would be another classifier."""
    backend = _setting(primitive, "_backend")
    models = [_setting(primitive, path) for path in _NOISE_SETTINGS]
    models.append((_setting(primitive, "options.run_options") or {}).get("noise_model"))
    # Fake backends build their noise model only when they first run.
    fake = any(cls.__name__ == "FakeBackendV2" for cls in type(backend).__mro__)
    if fake or any(_has_errors(model) for model in models):
        raise UnsupportedError(
            f"The model's {type(primitive).__name__} simulates noise, which an import would drop. Import the "
            "model with a primitive that has none, and then put noise back with "
            "model.on(Simulator(noise=Noise.from_qiskit(backend))), or give Noise the rates."
        )


@contextmanager
def refusing_remote() -> Iterator[None]:
    """Stop the networks and kernels of Qiskit Machine Learning before they send a job to a remote device."""

    def guarded(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        for path in ("sampler", "estimator", "_sampler", "_estimator"):
            if (primitive := _setting(owner, path)) is not None and is_remote(primitive):
                raise UnsupportedError(
                    f"This model's {type(owner).__name__} sends its circuits to a {type(primitive).__name__} "
                    "that may be remote, and Bulwarq runs no job there. Give it a local primitive, such as "
                    "StatevectorSampler or StatevectorEstimator."
                )
        return original(owner, *args, **kwargs)

    with ExitStack() as stack:
        if "qiskit_machine_learning" in sys.modules:
            from qiskit_machine_learning.gradients import BaseEstimatorGradient, BaseSamplerGradient
            from qiskit_machine_learning.neural_networks import NeuralNetwork
            from qiskit_machine_learning.state_fidelities import BaseStateFidelity

            stack.enter_context(patched(NeuralNetwork, "forward", guarded))
            for cls in (BaseEstimatorGradient, BaseSamplerGradient, BaseStateFidelity):
                stack.enter_context(patched(cls, "run", guarded))
        yield


def _has_errors(model: Any) -> bool:
    return bool(model) and not (hasattr(model, "is_ideal") and model.is_ideal())


def _number(primitive: Any, name: str) -> float | None:
    values = (_setting(primitive, path) for path in (name, f"options.{name}"))
    return next((value for value in values if isinstance(value, int | float)), None)


def _setting(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        return None
