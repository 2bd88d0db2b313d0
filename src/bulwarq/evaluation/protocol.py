"""The fixed sequence of attacks. Any change that can move a figure needs a new `VERSION`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from bulwarq.attacks import APGD, SPSA, Attack, Boundary, Judge, Margin, MinimumNorm, Noise, Problem, Square
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.minimum_norm import offer_shrunk
from bulwarq.evaluation.checks import check_model, noise_floor
from bulwarq.evaluation.findings import UNTRUSTED_GRADIENTS, finding
from bulwarq.output.progress import tracked

VERSION = "1"
CURVE_REACH = 2  # the curve runs to this many times eps

_GRADIENT = {"linear": Margin(steps=0), "apgd": APGD(steps=12), "margin": Margin()}
_GRADIENT_IF_RANDOM = {"linear": Margin(steps=0), "margin": Margin(rivals=3, rounds=0)}  # runs cost more
_FINISH = Margin(rivals=3, rounds=0)
_ESCALATION = {"square": Square(queries=5000), "spsa": SPSA(), "boundary": Boundary()}


class Campaign:
    """One run of the protocol, and what it has learnt about each sample."""

    def __init__(self, problem: Problem, proved: Tensor, *, progress: bool) -> None:
        self.problem, self.progress = problem.frugal(), progress
        self.proved = proved & (not problem.victim.random)  # whose curve needs an attack on every sample
        self.findings = check_model(problem)
        self.judge = Judge(self.problem)
        self.clean_margin = self.judge.consider(problem.ball.centre)
        self.correct = self.clean_margin >= 0
        self.nearest = Lowest(problem.ball.centre)  # the closest misclassified point, by distance
        self.nearest.score[~self.correct] = 0
        self.attacked: Counter[str] = Counter()  # how many samples each attack was given
        self.author = ["clean"] * len(problem)  # the attack that broke each sample, or came closest
        problem.victim.unanswered = False  # the checks went beyond the threat

    def run(self, candidates: Tensor | None) -> None:
        """Attack until every sample is broken or has survived all that the findings call for."""
        victim = self.problem.victim
        if candidates is not None:
            self._try(candidates)
        if "no-gradients" not in self._codes:
            self._attack_with(_GRADIENT_IF_RANDOM if victim.random else _GRADIENT, "Gradient attacks")
            if not victim.random:
                self._minimise()
        self._control()
        untrusted = bool(self._codes & UNTRUSTED_GRADIENTS)
        if untrusted:
            self._attack_with(_ESCALATION, "Long gradient-free attacks")
        if not victim.random:
            self._finish_curve(untrusted)
        self._conclude()

    def _conclude(self) -> None:
        """Add the findings that only the attacks could show, and withdraw one that they disproved."""
        victim = self.problem.victim
        if (self.clean_margin - self.judge.worst.score).max() > 8 * noise_floor(victim):
            self.findings = [found for found in self.findings if found.code != "constant"]
        if contradicted := int((self.proved & self.judge.broken).sum()):
            self.findings.append(finding("proof-contradicted", count=contradicted))
        if victim.unanswered:
            self.findings.append(finding("unanswered"))

    @property
    def _codes(self) -> set[str]:
        return {found.code for found in self.findings}

    @property
    def _standing(self) -> Tensor:
        """The rows left to attack. A random model's are left until they are wrong on nearly every run."""
        threshold = self.problem.enough if self.problem.victim.random else 0
        return self.problem.indices[(self.judge.worst.score >= threshold) & ~self.proved]

    @cached_property
    def _wide(self) -> Problem:
        return self.problem.resized(CURVE_REACH * self.problem.ball.radius)

    def _attack_with(self, attacks: Mapping[str, Attack], title: str) -> None:
        for name, attack in tracked(attacks.items(), title, show=self.progress):
            for rows in self._enter(name):
                self._submit(name, attack.propose(self.problem[rows]), rows)

    def _enter(self, name: str) -> Iterator[Tensor]:
        """Note that an attack is given the rows still standing, and return them in blocks."""
        rows = self._standing
        self.attacked[name] = max(self.attacked[name], len(rows))
        return self.problem.blocks(rows)

    def _control(self) -> None:
        """See if random search beats the gradients. It explores well, so let them finish what it began."""
        victim, gradients = self.problem.victim, "no-gradients" not in self._codes
        before, survivors = self.judge.worst.score, len(self._standing)
        explored, fewer = self.problem.ball.centre.clone(), victim.repeats
        self._attack_with({"noise": Noise(samples=32 // fewer)}, "Random noise")
        for rows in tracked(list(self._enter("square")), "Random search", show=self.progress):
            explored[rows] = Square(queries=256 // fewer).propose(self.problem[rows])
            self._submit("square", explored[rows], rows)
        won = self.judge.broken & (before >= 0) & (self.judge.worst.score < before - victim.tolerance)
        if gradients and won.any():
            self.findings.append(finding("gradient-free-wins", count=int(won.sum()), total=survivors))
        for rows in self._enter("square+margin") if gradients else ():
            self._submit("square+margin", _FINISH.propose(self.problem[rows], explored[rows]), rows)

    def _try(self, candidates: Tensor) -> None:
        """Judge inputs that were found elsewhere. Those that are the sample itself claim nothing."""
        offered = self.correct & (candidates != self.problem.ball.centre).any(1)
        if len(rows := self.problem.indices[offered]):
            self.attacked["verifier"] = len(rows)
            self._submit("verifier", candidates[rows], rows)

    def _submit(self, name: str, points: Tensor, rows: Tensor) -> None:
        before = self.judge.worst.score[rows]
        improved = self.judge.consider(points, rows) < before
        for row, stood in zip(rows[improved].tolist(), (before[improved] >= 0).tolist(), strict=True):
            if stood or self.author[row] == "clean":  # a random model's rows are attacked past breaking
                self.author[row] = name

    def _minimise(self) -> None:
        """Find how close each correct sample is to an error. That draws the curve, and may break more."""
        self.attacked["minimum-norm"] = len(self._standing)
        blocks = list(self.problem.blocks(self.problem.indices[self.correct]))
        for rows in tracked(blocks, "Smallest attacks", show=self.progress):
            points = MinimumNorm().propose(self._wide[rows], self.judge.worst.points[rows])
            self._measure(points, rows)
            standing = ~self.judge.broken[rows]
            self._submit("minimum-norm", points[standing], rows[standing])

    def _measure(self, points: Tensor, rows: Tensor) -> None:
        """Note the distance of each point that the model, asked again, gets wrong."""
        wide = self._wide[rows]
        points = wide.ball.project(points)
        self.nearest.offer(points, wide.ball.distance(points).where(wide.margin(points) < 0, torch.inf), rows)

    def _finish_curve(self, untrusted: bool) -> None:
        """Pull in what the later attacks found, and look at other sizes if the gradients could not."""
        late = self.judge.broken & (self.nearest.score > self.problem.ball.radius[:, 0])
        for rows in self.problem.blocks(self.problem.indices[late]):
            offer_shrunk(self.problem[rows], self.judge.worst.points[rows], self.nearest, rows)
        for rows in self.problem.blocks(self.problem.indices[self.correct & untrusted]):
            wide = self._wide[rows]
            self._measure(Boundary(steps=6).propose(replace(wide, enough=-torch.inf)), rows)
            for _ in range(3):
                radius = (0.75 * self.nearest.score[rows, None]).minimum(wide.ball.radius)
                offer_shrunk(wide, Square(queries=400).propose(wide.resized(radius)), self.nearest, rows)
            standing = rows[~self.judge.broken[rows]]
            self._submit("boundary", self.nearest.points[standing], standing)
