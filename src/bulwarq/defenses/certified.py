"""Training on the second-order bound that `certify` proves."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from bulwarq.arguments.settings import check_fields
from bulwarq.attacks import frozen
from bulwarq.certification.bounds import curvature
from bulwarq.certification.form import read_form
from bulwarq.certification.reach import extent
from bulwarq.certification.recording import local_copy
from bulwarq.certification.trainable import half_ranges_and_shifts
from bulwarq.errors import UnsupportedError
from bulwarq.models.declaration import declaration_of, outputs_of
from bulwarq.models.layers import Gain
from bulwarq.models.recipe import Schedule
from bulwarq.threats import Threat, check_threat
from bulwarq.threats.balls import Ball
from bulwarq.training.objective import Objective, check_progress

_SCHEDULE = Schedule(epochs=100, batch_size=64, learning_rate=0.01)
_PROBE = 0.25  # of the way to the worst point, where a difference stands in for the gradient
_FIXED_ANGLE_SHIFT = 0.3
_FIXED_SHARPNESS = 30.0
_CLEAN_WEIGHT = 3.0
_WORTH_MENDING = 0.1  # of loss; the few rows that `finish` looks at cannot judge less
_MOST_CURVATURE = 2.0  # in logits; more would drown the data, and Adam would remember it for long


@dataclass(frozen=True)
class Certified(Objective):
    """Cross-entropy on the margins that the second-order bound guarantees within `threat`.

    Margins count as a fraction of their full range, times `sharpness`. A sharper loss settles for a fainter
    signal, which is proved more often but needs more shots: their number grows with its square. The
    default is 100 for fewer than 64 features, where more gains little, and otherwise 1500.
    """

    name = "certified"
    threat: Threat
    _: KW_ONLY
    sharpness: Annotated[float | None, Field(ge=1, le=1e4)] = None

    def __post_init__(self) -> None:
        check_threat(self.threat)
        check_fields(self)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        check_progress(progress)
        worst, mean, sharpness, clean_loss = self._guaranteed(model, x, y)
        loose, firm = 0.1 / sharpness**2, 0.01 * max(1, 1000 / sharpness)
        return _with_free_offsets(worst, y, mean, loose * (firm / loose) ** progress**4) + clean_loss

    def _sharpness(self, x: Tensor) -> float:
        return self.sharpness or (100 if x.shape[1:].numel() < 64 else 1500)

    def _guaranteed(
        self, model: nn.Module, x: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor, float, Tensor | float]:
        """Return the worst logits that the bound allows, the mean logits, the sharpness, and a clean loss."""
        ball = self.threat.for_model(model, x).around(x.detach().flatten(1))
        centre = extent(ball)[0].view(x.shape)
        half_range, angle_shift = half_ranges_and_shifts(model, ball, x.shape[1:], y)
        if angle_shift.requires_grad:
            room = _MOST_CURVATURE / (float(angle_shift.detach().square().mean()) / 2 + 1e-30)
            sharpness = min(self._sharpness(x), room)
        else:
            angle_shift, sharpness = (
                angle_shift.clamp(max=_FIXED_ANGLE_SHIFT),
                min(self._sharpness(x), _FIXED_SHARPNESS),
            )
        rivals = (y[:, None] + torch.arange(1, half_range.shape[1], device=y.device)) % half_range.shape[1]
        logits, tangents = _tangents(model, ball, centre, y, rivals)
        half_range = half_range.take_along_dim(rivals[:, :, None], 1)
        unit = sharpness / half_range.sum(2).mean().clamp(min=1e-12)
        deficits = unit * (curvature(half_range, angle_shift[:, None]) - tangents)
        worst = torch.zeros_like(logits).scatter(1, rivals, deficits)
        mean = unit * logits.mean(0)
        # A fixed encoding may leave two classes no margin, and the bound alone would then merge them.
        clean_loss = 0 if angle_shift.requires_grad else _CLEAN_WEIGHT * F.cross_entropy(unit * logits, y)
        return worst, mean - mean.mean(), sharpness, clean_loss

    def prepare(self, model: nn.Module, schedule: Schedule) -> Schedule:
        return _SCHEDULE if _rescalable(model) else schedule

    def check(self, model: nn.Module, x: Tensor) -> None:
        self.threat.for_model(model, x)
        if any(part.shots for part in read_form(local_copy(model), x.shape[1:], outputs_of(model, x)).parts):
            raise UnsupportedError(
                "Certified trains on exact expectations, and this model's backend has shots. Train "
                "model.on(Simulator()), and lower sharpness to need fewer shots afterwards."
            )

    @torch.no_grad()
    def start(self, model: nn.Module, x: Tensor) -> None:
        """Shrink a re-uploading model's encoding to the size that can be proved, and make it move slowly.

        Adam moves every weight at one pace, so the slowness goes into the front's gain. The circuit stays
        as it was at the mean input, and the logits take the scale on which they are trained.
        """
        if (model := _rescalable(model)) is None:
            return
        rows, front = model.rows(x[:: -(-len(x) // 1024)]), model.front
        ball, wanted = self.threat.for_model(model, rows).around(rows), self._sharpness(x) ** -0.5
        labels, middle = rows.new_zeros(len(rows), dtype=torch.long), rows.mean(0, keepdim=True)
        before, angle_shift = (
            model.angles(front(middle)),
            half_ranges_and_shifts(model, ball, rows.shape[1:], labels)[1],
        )
        # Even where the threat is small, the data's own spread must not swamp so sharp a loss.
        sizes = (ball.box[1] - ball.box[0]).mean(0).div(2).maximum(rows.std(0, correction=0) / 3)
        pace = _SCHEDULE.learning_rate * len(model.weight) * float((sizes * front.gain.abs()).mean())
        slower = wanted / 2 / max(pace, wanted / 2)
        front.gain.mul_(slower)
        model.weight.mul_(wanted / max(float(angle_shift.mean()), wanted) / slower)
        model.bias.add_((before - model.angles(front(middle)))[0])
        if isinstance(model.head, Gain):
            model.head.factor.fill_(math.copysign(self._sharpness(x) / 2, model.head.factor))

    def finish(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        """Move the class offsets into place by Newton's method, if training was too short to do so."""
        like = next(weight for weight in model.parameters() if weight.requires_grad)
        some = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")[:256]
        x, y = x[some].to(like), y[some].to(like.device)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        best, kept = math.inf, parameters_to_vector(weights).detach()
        for _ in range(8):
            with torch.enable_grad():
                worst, mean, *_ = self._guaranteed(model, x, y)
                rows = [
                    torch.autograd.grad(one, weights, retain_graph=True, materialize_grads=True)
                    for one in mean
                ]
            with torch.no_grad():
                now, loss = parameters_to_vector(weights), float(F.cross_entropy(worst, y))
                if loss < best:
                    best, kept = loss, now
                shift = _best_shift(worst, y, mean, 0, 300)
                if not loss > F.cross_entropy(worst + shift, y) + _WORTH_MENDING:
                    break
                slopes = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
                _assign(weights, now + torch.linalg.pinv(slopes, rtol=1e-4) @ shift)
        _assign(weights, kept)


def _rescalable(model: nn.Module) -> Any:
    """Return the model if each of its angles is a trained weight times one scaled feature, plus a bias."""
    circuit = declaration_of(model).circuit
    return circuit if circuit and circuit.feature_rates() is not None else None


@torch.no_grad()
def _assign(weights: list[nn.Parameter], values: Tensor) -> None:
    for weight, own in zip(weights, values.split([weight.numel() for weight in weights]), strict=True):
        weight.copy_(own.view_as(weight))


def _tangents(
    model: nn.Module, ball: Ball, centre: Tensor, y: Tensor, rivals: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits at the centres, and the least of each margin's tangent there, [B, rivals].

    The worst point needs no gradient of its own, so a difference towards it spares a second derivative.
    """
    (n_rows, n_rivals), shape = rivals.shape, centre.shape[1:]

    def leads(logits: Tensor) -> Tensor:
        ours = logits.take_along_dim(y[:, None, None], 2)
        return (ours - logits.take_along_dim(rivals[:, :, None], 2))[:, :, 0]

    def run(points: Tensor) -> Tensor:
        return outputs_of(model, centre).scores(model(points.reshape(-1, *shape))).unflatten(0, (n_rows, -1))  # type: ignore[no-any-return]

    middle = centre.flatten(1)[:, None]
    with frozen(model):
        leaf = middle.repeat(1, n_rivals, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(leads(run(leaf)).sum(), leaf)
    each = ball[torch.arange(n_rows, device=y.device).repeat_interleave(n_rivals)]
    worst = each.furthest(-gradient.flatten(0, 1)).view_as(leaf)
    logits = run(torch.cat([middle, middle.lerp(worst, _PROBE)], 1))
    at_centre = leads(logits[:, :1])
    return logits[:, 0], at_centre + (leads(logits[:, 1:]) - at_centre) / _PROBE


def _with_free_offsets(logits: Tensor, y: Tensor, mean: Tensor, stiffness: float) -> Tensor:
    """Return the least of cross_entropy(logits + u) + stiffness |u|^2 / 2 over a shift u of each class.

    One step on the circuit's biases moves all logits by far more than the signal in them. A loose spring
    lets training see past that, and stiffening it at the end brings the true logits into line.
    """
    shift = _best_shift(logits, y, mean, stiffness, 10)
    shift = shift + mean.detach() - mean  # so that an inexact shift leaks no gradient through the mean
    return F.cross_entropy(logits + shift, y) + stiffness / 2 * shift.square().sum()


@torch.no_grad()
def _best_shift(logits: Tensor, y: Tensor, mean: Tensor, stiffness: float, steps: int) -> Tensor:
    shift, counts = -mean, F.one_hot(y, logits.shape[1]).to(logits).mean(0)
    for _ in range(steps):
        slope = (logits + shift).softmax(1).mean(0) - counts + stiffness * shift
        shift = shift - slope / (0.5 / logits.shape[1] + stiffness)
    return shift
