"""Keeping a user's own code from spending money while we run it many thousands of times."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext


@contextmanager
def refusing_remote() -> Iterator[None]:
    """Refuse any circuit that PennyLane or Qiskit would send to a remote device inside the block."""
    with ExitStack() as stack:
        if "pennylane" in sys.modules:
            from bulwarq.interop.pennylane import source as pennylane

            stack.enter_context(pennylane.refusing_remote())
        if "qiskit" in sys.modules:
            from bulwarq.interop.qiskit import primitives

            stack.enter_context(primitives.refusing_remote())
        with refusing_remote_backends():
            yield


def refusing_remote_backends() -> AbstractContextManager[None]:
    """Refuse only the jobs that code sends to a Qiskit backend itself, which no import can redirect."""
    if "qiskit" not in sys.modules:
        return nullcontext()
    from bulwarq.interop.qiskit.backends import only_local_backends

    return only_local_backends()
