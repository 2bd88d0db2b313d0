"""Stopping hand-written code before it sends a job to a remote backend of Qiskit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.errors import UnsupportedError
from bulwarq.interop.patches import patched

with needs_extra("qiskit"):
    from qiskit.primitives import BaseEstimatorV2, BaseSamplerV2
    from qiskit.providers import BackendV2


@contextmanager
def only_local_backends() -> Iterator[None]:
    """Refuse `run` on a backend that is not known to be local, and on a primitive around one."""
    with ExitStack() as stack:
        for cls in {cls for base in (BackendV2, BaseSamplerV2, BaseEstimatorV2) for cls in _derived(base)}:
            if "run" in vars(cls) and not cls.__module__.startswith("qiskit_aer."):
                stack.enter_context(patched(cls, "run", _run_locally))
        yield


def _derived(base: type[Any]) -> Iterator[type[Any]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _derived(cls)


def _run_locally(run: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    backend = owner if isinstance(owner, BackendV2) else getattr(owner, "_backend", None)
    if backend is not None:
        from bulwarq.backends.qiskit_service import LOCAL_BACKENDS  # which takes seconds to import

        if not isinstance(backend, LOCAL_BACKENDS):
            raise UnsupportedError(
                f"This model sends its circuits to a {type(backend).__name__} that may be remote, and "
                "Bulwarq runs no job there. Give it a local backend, such as AerSimulator()."
            )
    return run(owner, *args, **kwargs)
