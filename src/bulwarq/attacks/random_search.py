"""Attacks that try random points and need no gradients."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.problem import Problem
from bulwarq.threats.fidelity_ball import FidelityBall

_TRIALS = 8  # a row in each call of the model, whose overhead would otherwise dominate
_MOST_CHANNELS = 4


class Noise(Attack):
    """The control: the worst of `samples` random points, half inside the threat and half on its edge."""

    samples: PositiveInt = 64

    def propose(self, problem: Problem) -> Tensor:
        best = Lowest(problem.ball.centre)
        for on_edge, count in ((True, -(-self.samples // 2)), (False, self.samples // 2)):
            for rows in problem.blocks(problem.indices.repeat(count)):
                some = problem[rows]
                points = (some.ball.sample_edge if on_edge else some.ball.sample)(problem.generator)
                best.offer(points, some.margin(points), rows)
        return best.points


class Square(Attack):
    """Random search after Andriushchenko et al. (arXiv:1912.00049), stopping at the first success.

    Each trial shifts a square of an image, or a random subset of a plain vector, and these shrink as the
    `queries` run out. Unlike the paper's, one kind of trial serves both norms, and eight are made at once.
    """

    queries: PositiveInt = 5000

    def propose(self, problem: Problem) -> Tensor:
        problem, layout = problem.frugal(), _layout(problem)
        rounds = -(-self.queries // _TRIALS)
        best, rows = Lowest(problem.ball.centre), problem.indices.repeat(_TRIALS)
        trials = problem[rows]
        for done in range(rounds):
            if done:
                points = _shifted(trials, best.points[rows], layout, done / rounds)
            else:
                stripes = (problem.uniform(len(rows), layout[0], 1, *layout[2:]) - 0.5).sign()
                points = trials.ball.furthest(trials.ball.oriented(stripes.expand(-1, *layout).flatten(1)))
            best.score = best.score.nextafter(best.score + 1)  # so that a tie wins, and a plateau is crossed
            best.offer(points, trials.margin(points), rows)
            going = (best.score[rows] >= problem.enough).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(rows):
                trials, rows = trials[going], rows[going]
        return best.points


def _layout(problem: Problem) -> tuple[int, int, int, int]:
    """Read a row as (channels, height, width, channels). A plain vector is all channels."""
    if problem.victim.x.is_complex():
        return problem.ball.centre.shape[1], 1, 1, 1
    schema = problem.victim.declared.schema
    shape = torch.Size(schema.input_shape) if schema else problem.victim.shape
    if len(shape) == 1:
        return shape[0], 1, 1, 1
    if len(shape) == 3 and shape[2] <= _MOST_CHANNELS < shape[0]:
        return 1, shape[0], shape[1], shape[2]
    return shape[:-2].numel(), shape[-2], shape[-1], 1


def _shifted(problem: Problem, points: Tensor, layout: tuple[int, ...], progress: float) -> Tensor:
    """Push a random patch of each point up or down, favouring the way that has more room."""
    ball, (n_rows, n_features) = problem.ball, points.shape
    fraction = (
        0.4 * (0.4 * n_features) ** -progress * (0.5 + problem.uniform(n_rows, 1))
    )  # down to one feature
    if layout[1:3] == (1, 1):
        keys = problem.uniform(n_rows, n_features) + (ball.stretch == 0)
        patch = (keys <= fraction.maximum(keys.amin(1, keepdim=True))).view(n_rows, *layout)
    else:
        side = (fraction * layout[1] * layout[2]).sqrt().round().clamp(min=1)
        down, across = (_span(problem, side, length) for length in layout[1:3])
        patch = down[:, None, :, None, None] & across[:, None, None, :, None]
    patch = patch.to(points)
    if isinstance(ball, FidelityBall):  # where no way has more room than another
        shift = ball.oriented(patch.flatten(1) * (problem.uniform(n_rows, n_features) - 0.5))
        return ball.step(points, shift, (1 - progress) * ball.radius * problem.uniform(n_rows, 1))
    below, above = (
        (side - points).view(n_rows, *layout).mul_(patch).sum((2, 3), True).abs() for side in ball.box
    )
    signs = torch.where(problem.uniform(*above.shape) * (above + below) < above, 1, -1)
    size = 6 * ball.radius * problem.uniform(n_rows, 1) * ball.direction(torch.ones_like(points[:1]))
    return ball.project(points + size * (patch * signs).flatten(1))


def _span(problem: Problem, side: Tensor, length: int) -> Tensor:
    """Return a mask [B, length] with a run of `side` at a random place in each row."""
    start = (problem.uniform(len(side), 1) * (length - side + 1).clamp(min=1)).floor()
    offset = torch.arange(length, device=side.device) - start
    return (offset >= 0) & (offset < side)
