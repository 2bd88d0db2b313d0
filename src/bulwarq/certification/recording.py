"""Running a model without its circuits, to see what goes into them and what is made of their values."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.tensors import ArrayLike, as_tensor
from bulwarq.backends import Backend, Simulator
from bulwarq.certification.affinity import NotAffineError, OnlyAffine
from bulwarq.circuits import Circuit
from bulwarq.errors import UnsupportedError
from bulwarq.models.base import Classifier
from bulwarq.models.model_state import backends_of, check_callable, hosts_of

_Made = Callable[[Tensor], Tensor]


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"No exact proof covers this model: {reason}. certify_smoothed gives certificates for the smoothed "
        "version of any model."
    )


@dataclass(frozen=True, eq=False)
class Call:
    """A request to a backend, and the zeros that stood in for its answer."""

    backend: Backend
    circuit: Circuit
    observables: tuple[str, ...]
    angles: Tensor
    state: Tensor | None
    answer: Tensor


class _Recorder(Simulator):
    def __init__(self, backend: Backend, calls: list[Call], n_rows: int, made: _Made) -> None:
        super().__init__()
        self._backend, self._calls, self._n_rows, self._made = backend, calls, n_rows, made

    def expectations(
        self,
        circuit: Circuit,
        angles: ArrayLike,
        observables: Sequence[str],
        *,
        state: ArrayLike | None = None,
        wrt: Sequence[int] | None = None,
    ) -> Tensor:
        angles = as_tensor(angles, "angles")
        n_runs, rest = divmod(len(angles), self._n_rows)  # a row may take several, such as one a patch
        if rest or not n_runs:
            raise refusal(f"it runs a circuit {len(angles)} times for {self._n_rows} rows")
        starts = None if state is None else as_tensor(state, "state").expand(len(angles), -1).clone()
        for run in range(n_runs):
            zeros = self._made(angles.new_zeros(self._n_rows, len(observables))).requires_grad_()
            own = angles[run::n_runs].clone(), None if starts is None else starts[run::n_runs]
            self._calls.append(Call(self._backend, circuit, tuple(observables), *own, zeros))
        return torch.stack([call.answer for call in self._calls[-n_runs:]], 1).flatten(0, 1)


@contextmanager
def recording(model: nn.Module, n_rows: int, made: _Made = lambda zeros: zeros) -> Iterator[list[Call]]:
    """Inside the block the model runs no circuit, and each request is added to the list."""
    calls: list[Call] = []
    backends = {host: host.backend for host in hosts_of(model)}
    try:
        for host, backend in backends.items():
            host.backend = _Recorder(backend, calls, n_rows, made)
        yield calls
    finally:
        for host, backend in backends.items():
            host.backend = backend


def local_copy(model: object) -> nn.Module:
    """Return a frozen copy on the CPU, refusing a model that does not run circuits on the simulator."""
    check_callable(model)
    if not isinstance(model, nn.Module) or not (backends := backends_of(model)):
        raise refusal("it runs no circuit on a Bulwarq backend")
    for backend in backends:
        if type(backend) is not Simulator:
            raise refusal(
                f"the errors of its {type(backend).__name__} backend are not known exactly (to prove "
                "it under a stated noise model, pass model.on(Simulator(noise=...)))"
            )
    with torch.inference_mode(False):
        return copy.deepcopy(model).cpu().eval().requires_grad_(False)


def without_shots(backend: Any) -> Simulator:
    return Simulator(noise=backend.noise)


def drop_shots(model: nn.Module) -> None:
    """Make `model` read exact expectations."""
    for host in hosts_of(model):
        host.backend = without_shots(host.backend)


def trace(model: nn.Module, x: Tensor) -> tuple[list[Call], Tensor]:
    """Return the calls and the outputs of a disposable model, having shown both to be affine.

    `x` must require a gradient, and the model's weights must not.
    """
    for part in model.modules():
        if isinstance(part, Classifier) and getattr(part.rows, "__func__", None) is Classifier.rows:
            part.rows = lambda x: x.flatten(1)  # type: ignore[method-assign]  # its check for NaN reads values
    guard = OnlyAffine()
    guard.admit(x)
    try:
        with recording(model, len(x), guard.admit) as calls, guard:
            logits = model(x.clone())
        guard.check_seen(logits)
    except NotAffineError as error:
        what = (
            "its angles or amplitudes are not affine in the input"
            if depends(error.operand, [x])
            else "its head is not linear"
        )
        raise refusal(f"{what} (it applies {error.operation})") from None
    except RuntimeError as error:
        raise refusal(f"it does not run in float64 with gradients ({error})") from error
    answers = [call.answer for call in calls]
    if not calls:
        raise refusal("it runs no circuit")
    if depends(logits, [x]):
        raise refusal("its head reads the input as well as the expectations")
    if any(depends(t, answers) for call in calls for t in (call.angles, call.state) if t is not None):
        raise refusal("one of its circuits is driven by another, so its angles are not affine in the input")
    return calls, logits


def depends(tensor: Tensor, sources: Sequence[Tensor]) -> bool:
    if not tensor.requires_grad or not sources:
        return False
    gradients = torch.autograd.grad(tensor.sum().real, sources, retain_graph=True, allow_unused=True)
    return any(gradient is not None for gradient in gradients)


def jacobian(outputs: Tensor, inputs: Tensor, *, differentiable: bool = False) -> Iterator[Tensor]:
    """Yield the matrix of a map that is affine row by row, as many of its rows at a time as the batch has."""
    n_rows, n_outputs = outputs.shape
    for wanted in torch.arange(n_outputs, device=outputs.device).split(n_rows):
        gradient = None
        if outputs.requires_grad:
            picked = outputs[: len(wanted)].gather(1, wanted[:, None]).sum()
            (gradient,) = torch.autograd.grad(picked, inputs, None, True, differentiable, allow_unused=True)
        yield (torch.zeros_like(inputs) if gradient is None else gradient)[: len(wanted)].flatten(1)
