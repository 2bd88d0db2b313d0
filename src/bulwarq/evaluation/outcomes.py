"""From the attacks' inputs to each sample's outcome."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.attacks import Victim
from bulwarq.evaluation.protocol import CURVE_REACH, Campaign
from bulwarq.threats import Threat

DRAWS = 32  # fresh runs on which a random model is scored
STEPS_TO_EPS = 10  # points of the curve


@dataclass(frozen=True)
class Outcome:
    """`right[i, j]` is the fraction of runs that get sample j right under attacks of size `sizes[i]`."""

    sizes: list[float]
    right: Tensor
    predictions: Tensor
    adversarial_predictions: Tensor
    breaking_eps: Tensor  # infinite if none was found


def score(campaign: Campaign, threat: Threat) -> Outcome:
    """Score the clean inputs, the judge's worst cases, and the sizes between and beyond."""
    eps = threat.eps
    fractions = range(CURVE_REACH * STEPS_TO_EPS + 1) if eps else [0]
    sizes = [eps * (fraction / STEPS_TO_EPS) for fraction in fractions]
    sizes = [size for size in sizes if size <= threat.largest_eps]
    scorer = _score_afresh if campaign.problem.victim.random else _score_exactly
    return scorer(campaign, eps, sizes)


def _score_exactly(campaign: Campaign, eps: float, sizes: list[float]) -> Outcome:
    victim, judge = campaign.problem.victim, campaign.judge
    labels, distance = campaign.problem.goal.labels, campaign.nearest.score.double()
    predictions = victim.predictions
    attacked = predictions.where(
        (judge.worst.points == victim.rows).all(1), victim.predict(judge.worst.points)
    )
    # The last word on each side of eps is the model's, on the very inputs that are returned.
    attacked = attacked.where(predictions == labels, predictions)
    beyond = distance.new_tensor(eps).nextafter(distance.new_tensor(torch.inf))
    distance = torch.where(attacked != labels, distance.clamp(max=eps), distance.maximum(beyond))
    distance = distance.where(predictions == labels, 0)
    right = distance > distance.new_tensor(sizes)[:, None]
    right[0] = predictions == labels
    return Outcome(sizes, right.double(), predictions, attacked, distance)


def _score_afresh(campaign: Campaign, eps: float, sizes: list[float]) -> Outcome:
    """The search kept its luckiest runs, so none of them is reused. Other sizes rescale its inputs."""
    problem, worst = campaign.problem, campaign.judge.worst
    ball, labels = problem.ball, problem.goal.labels
    at_eps = sizes.index(eps)
    polls = [votes(problem.victim, ball.centre)]
    for size in sizes[1:]:
        resized = ball.resized(ball.radius * (size / eps))
        points = ball.centre.lerp(worst.points, (size / eps) ** (1 / ball.power))
        polls.append(votes(problem.victim, resized.project(points)))
    right = torch.stack([poll.gather(1, labels[:, None])[:, 0] for poll in polls])
    if right[at_eps].sum() > right[0].sum():  # an attacker may always leave the inputs alone
        worst.points, polls[at_eps], right[at_eps] = ball.centre, polls[0], right[0]
    wrong = torch.stack([poll.argmax(1) != labels for poll in polls])
    wrong[:at_eps] &= wrong[at_eps]
    distance = right.new_tensor(sizes)[:, None].where(wrong, torch.inf).amin(0)
    return Outcome(sizes, right, polls[0].argmax(1), polls[at_eps].argmax(1), distance)


def votes(victim: Victim, points: Tensor) -> Tensor:
    """Return the fraction of fresh runs that give each class, [B, classes]."""
    draws, fractions = DRAWS if victim.random else 1, []
    for chunk in points.split(victim.batch_size):
        classes = victim.predict(chunk.repeat(draws, 1)).view(draws, -1)
        fractions.append(F.one_hot(classes, victim.n_classes or 2).double().mean(0))
    return torch.cat(fractions)
