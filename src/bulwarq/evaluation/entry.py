"""One call from a model and a threat to a robustness figure that can be cited."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from bulwarq.arguments.states import real_rows
from bulwarq.arguments.tensors import ArrayLike, as_tensor
from bulwarq.attacks import Problem, examined
from bulwarq.attacks.weighting import weighting_of
from bulwarq.data.names import numbered
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.evaluation.fidelity import state_fidelity
from bulwarq.evaluation.findings import finding
from bulwarq.evaluation.outcomes import DRAWS, Outcome, score
from bulwarq.evaluation.protocol import VERSION, Campaign
from bulwarq.models.declaration import declaration_of
from bulwarq.models.model_state import Model
from bulwarq.results.accuracy import Weighting
from bulwarq.results.base import ThreatRecord
from bulwarq.results.evaluation import ClassResult, CurvePoint, Evaluation, Stage
from bulwarq.threats import Threat


def evaluate(
    model: Any,
    x: ArrayLike,
    y: ArrayLike,
    threat: Threat,
    *,
    seed: int = 0,
    proved: ArrayLike = None,
    candidates: ArrayLike = None,
    weights: ArrayLike = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Attack `model` with the fixed protocol, and return an upper bound on its accuracy under `threat`.

    `proved` marks samples certified against this threat, which are then attacked only beyond eps, for
    the curve. `candidates`, shaped like `x`, are inputs found elsewhere, such as a verifier's
    counterexamples, to be judged first. `weights` says how much each row counts in the totals. The model
    runs in eval mode on at most `batch_size` rows at a time, and is left as it was found.
    """
    _check_local(model)
    with examined(model, x, seed=seed, batch_size=batch_size) as victim:
        problem = Problem.of(victim, y, threat, seed=seed)
        victim.check_not_empty()
        weighting = weighting_of(victim.rows, weights)
        offered = None if candidates is None else _candidates(candidates, problem)
        campaign = Campaign(problem, _mask(proved, problem), progress=progress)
        if threat.eps:
            campaign.run(offered)
        return _record(campaign, score(campaign, threat), threat, weighting, seed)


def _check_local(model: Model) -> None:
    """A budget of paid shots would run out partway, and leave nothing to show for them."""
    if providers := declaration_of(model).providers:
        raise UnsupportedError(
            f"The model runs on {providers[0]!r}, and the protocol needs thousands of circuits per sample. "
            "Evaluate it on a local simulator and run result.adversarial on the remote machine, or "
            "call one attack there, such as attacks.FGSM()."
        )


def _mask(proved: ArrayLike, problem: Problem) -> Tensor:
    mask = torch.zeros(len(problem), dtype=torch.bool) if proved is None else as_tensor(proved, "proved")
    if mask.shape != (len(problem),) or mask.dtype != torch.bool:
        raise InputError(
            f"proved has shape {tuple(mask.shape)} and type {mask.dtype}, but must hold True or False for "
            f"each of {len(problem)} rows, as `certify(...).certified` does."
        )
    return mask.to(problem.goal.labels.device)


def _candidates(candidates: ArrayLike, problem: Problem) -> Tensor:
    points, victim = as_tensor(candidates, "candidates").detach(), problem.victim
    if points.shape not in (victim.x.shape, victim.rows.shape):
        raise InputError(
            f"candidates has shape {tuple(points.shape)}, but must have x's, {tuple(victim.x.shape)}."
        )
    if points.is_complex() and not (victim.x.is_complex() and points.shape == victim.x.shape):
        raise InputError(f"candidates has type {points.dtype}, but must be inputs of the same kind as x.")
    if victim.x.is_complex() and points.shape == victim.x.shape:
        points = points.to(torch.promote_types(points.dtype, victim.x.dtype))
    return real_rows(points).to(victim.rows)


def _record(
    campaign: Campaign, outcome: Outcome, threat: Threat, weighting: Weighting, seed: int
) -> Evaluation:
    victim, labels = campaign.problem.victim, campaign.problem.goal.labels
    declared, adversarial = victim.declared, campaign.judge.inputs()
    clean, attacked = outcome.right[0], outcome.right[outcome.sizes.index(threat.eps)]
    robust, correct = outcome.adversarial_predictions == labels, outcome.predictions == labels
    broken_by = tuple(
        None if stands else author if right else "clean"
        for stands, right, author in zip(robust.tolist(), correct.tolist(), campaign.author, strict=True)
    )
    broken = Counter(broken_by)
    names = declared.class_names
    if len(names) != victim.n_classes:
        names = numbered(victim.n_classes or 2)
    findings = campaign.findings
    if victim.random:
        findings = [*findings, finding("random", noise=victim.noise, repeats=victim.repeats, draws=DRAWS)]
    fidelity = None
    if victim.x.is_complex():
        fidelity = state_fidelity(victim.model, victim.x, adversarial)
    elif declared.circuit and declared.circuit.encoding == "amplitude":
        fidelity = state_fidelity(declared.circuit, victim.x, adversarial)
    return Evaluation(
        seed=seed,
        protocol=VERSION,
        threat=ThreatRecord.of(victim.facing(threat)),
        weighting=weighting,
        clean_accuracy=weighting.mean(clean),
        clean_interval=weighting.interval(clean),
        robust_accuracy=weighting.mean(attacked),
        robust_interval=weighting.interval(attacked),
        findings=tuple(sorted(findings, key=lambda found: found.severity != "warning")),
        draws=DRAWS if victim.random else 1,
        class_names=names,
        per_class=tuple(
            _class_result(
                label, names[label], *(each[labels == label] for each in (clean, attacked, victim.rows))
            )
            for label in labels.unique().tolist()
        ),
        curve=_curve(outcome, threat.eps, weighting),
        stages=tuple(
            Stage(attack=name, attacked=n, broken=broken[name])
            for name, n in campaign.attacked.items()
            if n or broken[name]
        ),
        labels=labels,
        predictions=outcome.predictions,
        adversarial=adversarial,
        adversarial_predictions=outcome.adversarial_predictions,
        robust=robust,
        broken_by=broken_by,
        breaking_eps=tuple(size if math.isfinite(size) else None for size in outcome.breaking_eps.tolist()),
        fidelity=fidelity,
    )


def _class_result(label: int, name: str, clean: Tensor, attacked: Tensor, rows: Tensor) -> ClassResult:
    return ClassResult(
        label=label,
        name=name,
        n_samples=len(clean),
        clean_accuracy=float(clean.mean()),
        robust_accuracy=float(attacked.mean()),
        robust_interval=weighting_of(rows).interval(attacked),
    )


def _curve(outcome: Outcome, eps: float, weighting: Weighting) -> tuple[CurvePoint, ...]:
    """A smaller attack is also a larger one, so where fresh runs would make the curve rise it stays level."""
    at_eps, points = outcome.sizes.index(eps), []
    level = outcome.right[0]
    for index, (size, right) in enumerate(zip(outcome.sizes, outcome.right, strict=True)):
        if index < at_eps:
            right = max(right, outcome.right[at_eps], key=weighting.mean)
        level = min(level, right, key=weighting.mean)
        points.append(
            CurvePoint(eps=size, accuracy=weighting.mean(level), interval=weighting.interval(level))
        )
    return tuple(points)
