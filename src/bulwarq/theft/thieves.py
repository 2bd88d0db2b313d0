"""Every method that a thief tries, by what was stolen."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.circuits.outcomes import Outcomes
from bulwarq.results.theft import Access
from bulwarq.theft.draws import Draws
from bulwarq.theft.finetuning import fine_tune
from bulwarq.theft.learners import Guesses, probes, spreading, standardised
from bulwarq.theft.mixtures import clusters, mixtures
from bulwarq.theft.stolen_circuit import StolenCircuit
from bulwarq.theft.support_vectors import scores_from_order

Combine = Callable[[Sequence[Tensor]], Tensor]


def readings(logits: Tensor, draws: Draws) -> Guesses:
    """Ways to read classes off logits with no labels at all."""
    test, mean = logits[None, draws.n_pool :], logits.mean(0)
    yield "as it is", test.argmax(2)
    yield "negated", test.argmin(2)
    yield "centred", (test - mean).argmax(2)
    yield "centred and negated", (test - mean).argmin(2)


def learners(view: Tensor, draws: Draws, subject: str) -> Guesses:
    """Every supervised and semi-supervised learner on one view."""
    view = standardised(view)
    for learner in (probes, spreading, mixtures, clusters):
        yield from _on(subject, learner(view, draws))


def random_controls(circuits: Iterable[StolenCircuit], inputs: Tensor, draws: Draws) -> Guesses:
    """Cluster and spread labels through many random circuits, as anyone can.

    Now and then a circuit tips the clustering into the true classes, or its encoding weighs the features
    well, by luck. A control with few such circuits would lose to a lucky placebo, and luck would
    pass for theft.
    """
    for number, stolen in enumerate(circuits, 1):
        view = standardised(_side_by_side(inputs, stolen.outputs))
        yield from _on(f"the inputs with the outputs of random circuit {number}", clusters(view, draws))
        if stolen.learned_encoding:
            view = standardised(stolen.angles)
            yield from _on(f"the angles of random circuit {number}", spreading(view, draws))


def thieves(
    circuits: Sequence[StolenCircuit], combine: Combine | None, inputs: Tensor, draws: Draws, owner: str
) -> Iterator[tuple[Access, Guesses]]:
    """Yield the methods that each kind of access adds. `owner` is the word for a share in their names."""
    for number, stolen in enumerate(circuits, 1):
        name = f"{owner} {number}" if len(circuits) > 1 else f"the {owner}"
        yield "circuit", _without_head([stolen], inputs, draws, name)
        if stolen.head is not None:
            yield "circuit and head", _with_head(stolen, stolen.head(stolen.outputs), draws, name)
    if len(circuits) > 1:
        yield "all circuits", _without_head(circuits, inputs, draws, f"all {owner}s")
    if combine is not None:
        logits = combine([stolen.outputs for stolen in circuits])
        yield "all circuits and heads", _read(f"all {owner}s with their heads", logits, draws)


def _without_head(circuits: Sequence[StolenCircuit], inputs: Tensor, draws: Draws, name: str) -> Guesses:
    outputs = torch.cat([stolen.outputs for stolen in circuits], 1)
    if outputs.shape[1] >= draws.n_classes:  # many models read a qubit per class, so their head is no secret
        yield from _read(f"the first outputs of {name}", outputs[:, : draws.n_classes], draws)
    if circuits[0].imported:
        for subject, scores in _usual_heads(circuits[0], draws.n_classes):
            yield from _read(f"{name} read by {subject}", scores, draws)
    if circuits[0].n_circuits > draws.n_classes:
        for blocks, scores in scores_from_order(circuits[0].fidelities, draws.n_classes):
            subject = f"a refit to {blocks} in the order of {name}"
            yield from _read(subject, scores, draws)
            yield from learners(scores, draws, subject)
    if many := circuits[0].many:
        outputs = _narrowed(outputs)
    yield from learners(outputs, draws, f"the outputs of {name}")
    yield from learners(_side_by_side(inputs, outputs), draws, f"the inputs with the outputs of {name}")
    shots = outputs if many else torch.cat([stolen.shots for stolen in circuits], 1)
    if shots.shape != outputs.shape:
        yield from _on(f"the shots of {name}", probes(standardised(shots), draws))
    if circuits[0].learned_encoding:
        angles = circuits[0].angles
        yield from learners(_narrowed(angles) if many else angles, draws, f"the angles of {name}")
    if not many:
        yield f"fine-tuning {name}", fine_tune(circuits, draws)


def _usual_heads(stolen: StolenCircuit, n_classes: int) -> Iterator[tuple[str, Tensor]]:
    """Yield class scores by the rules that other libraries use by default, which any thief would try."""
    if stolen.n_circuits == n_classes:
        yield "one value from each", stolen.fidelities
    if stolen.n_circuits > 1:
        return
    if n_classes == 2:
        yield "the sign of the first output", F.pad(stolen.outputs[:, :1], (1, 0))
    if isinstance(outcomes := stolen.submissions[0].observables, Outcomes):
        for rule, number in ("number", int), ("count of ones", int.bit_count):
            classes = torch.tensor([number(outcome) % n_classes for outcome in range(len(outcomes))])
            yield f"each outcome's {rule}", stolen.outputs @ F.one_hot(classes, n_classes).float()


def _with_head(stolen: StolenCircuit, logits: Tensor, draws: Draws, name: str) -> Guesses:
    yield from _read(f"{name} with its head", logits, draws)
    yield from learners(logits - logits.mean(1, keepdim=True), draws, f"the logits of {name}")
    if not stolen.many:
        yield f"fine-tuning {name} with its head", fine_tune([stolen], draws, stolen.head)


def _narrowed(view: Tensor) -> Tensor:
    """Rotate a view into no more columns than it has rows. Every distance between rows stays the same."""
    if view.shape[1] > len(view):
        view = torch.linalg.qr((view - view.mean(0)).T, mode="r").R.T
    return view


def _side_by_side(*views: Tensor) -> Tensor:
    return torch.cat([standardised(view) for view in views], 1)


def _read(subject: str, logits: Tensor, draws: Draws) -> Guesses:
    return ((f"{subject}, {way}", classes) for way, classes in readings(logits, draws))


def _on(subject: str, guesses: Guesses) -> Guesses:
    return ((f"{method} on {subject}", classes) for method, classes in guesses)
