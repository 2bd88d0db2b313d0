"""The two answers that lead every report: can the model be fooled, can it be stolen, and what to run next."""

from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from bulwarq.report import steps
from bulwarq.report.steps import Step
from bulwarq.report.words import enough_for_most, threat_in_brief
from bulwarq.results.audit import AuditRecord
from bulwarq.results.certification import Certification
from bulwarq.results.evaluation import Evaluation
from bulwarq.results.theft import TheftAudit
from bulwarq.text import counted, percent, points, visible

Tone = Literal["bad", "mixed", "good", "unknown"]
_FOOLED, _STOLEN = "Can it be fooled?", "Can it be stolen?"
_PROTECTED = {"stiq": "under STIQ", "sealed": "if sealed"}
_RARELY, _OFTEN = 0.05, 0.25  # shares of the rows that a model gets right
_MANY_SHOTS = 100_000  # far more than anyone would choose unwarned


class Answer(NamedTuple):
    question: str
    word: str
    tone: Tone
    reason: str
    step: Step | None


class Tally(NamedTuple):
    """How the test rows ended. The four add up to all of them."""

    proved: int
    unbroken: int
    fooled: int
    wrong: int  # with no attack

    @property
    def right(self) -> int:
        return sum(self) - self.wrong

    @property
    def frequency(self) -> str:
        """How often an attack works."""
        if self.fooled < _RARELY * self.right:
            return "rarely"
        return "sometimes" if self.fooled < _OFTEN * self.right else "often"


def tally(evaluation: Evaluation, proof: Certification | None) -> Tally:
    standing = evaluation.robust.cpu()
    proved = 0 if proof is None else int((proof.certified & standing).sum())
    unbroken, wrong = int(standing.sum()) - proved, evaluation.broken_by.count("clean")
    return Tally(proved, unbroken, len(standing) - proved - unbroken - wrong, wrong)


def answers(audit: AuditRecord) -> tuple[Answer, Answer]:
    return _fooling(audit), _stealing(audit)


def plain_verdict(audit: AuditRecord) -> str:
    """Return both answers as plain text."""
    return visible("\n".join(f"{answer.question} {answer.word} {answer.reason}" for answer in answers(audit)))


def _fooling(audit: AuditRecord) -> Answer:
    evaluation = audit.evaluation
    rows, clean = tally(evaluation, audit.proof), percent(evaluation.clean_accuracy)
    answer = partial(Answer, _FOOLED)
    if useless(evaluation):
        reason = f"With no attack it is right on {clean} of the test rows, no better than a fixed answer."
        return answer("It does not work yet.", "bad", reason, Step("Check the data, and train it again."))
    if not evaluation.threat.eps:
        reason = f"With eps 0 nothing was changed. The model is right on {clean} of the test rows."
        return answer("Not tested.", "unknown", reason, Step("Audit it with an eps above 0."))

    reason, step = _under_attack(audit, rows), _remedy(audit, rows)
    if not rows.fooled:
        word = "Not by these attacks." if rows.unbroken else "Not on these rows."
        return answer(word, "mixed" if evaluation.warnings else "good", reason, step)
    word = f"Yes, {rows.frequency}."
    if (
        audit.before
        and (earlier := tally(audit.before.evaluation, None)).fooled
        and earlier.frequency != rows.frequency
    ):
        word = f"{earlier.frequency.capitalize()} before; now {rows.frequency}."
    return answer(word, "mixed" if rows.frequency == "rarely" else "bad", reason, step)


def _remedy(audit: AuditRecord, rows: Tally) -> Step:
    proof = audit.proof
    if rows.frequency == "rarely":
        settled = proof and rows.unbroken < _RARELY * rows.right
        return steps.guard(audit, "Keep it so:") if settled else steps.prove(audit)
    # The closed-form bounds hold only while the encoding weights are small, and hardening grows them.
    if proof and 2 * (rows.proved - proof.proved_by.get("branch and bound", 0)) > rows.right:
        return steps.guard(audit, "Most rows are proved, which adversarial training could undo. Instead,")
    return steps.harden(audit)


def useless(evaluation: Evaluation) -> bool:
    """A model that has learnt nothing is hard to fool, which must not pass for robustness."""
    constant = any(finding.code in ("constant", "one-class") for finding in evaluation.findings)
    recall = fmean(row.clean_accuracy for row in evaluation.per_class)  # fair to rare classes
    chance = 1 / len(evaluation.class_names) if len(evaluation.per_class) > 1 else 0
    return constant or recall <= chance or not tally(evaluation, None).right


def _under_attack(audit: AuditRecord, rows: Tally) -> str:
    evaluation = audit.evaluation
    change = f"accuracy {_change(evaluation)}"
    if audit.before is not None:
        change = (
            f"the earlier model's accuracy {_change(audit.before.evaluation)}. Now it {_change(evaluation)}"
        )
    sentences = [f"Under {threat_in_brief(evaluation.threat, audit.data)}, {change}."]
    if rows.proved and (proof := audit.proof):
        hedge = ", bar rare bad luck with the shots" if proof.shots else ""
        limit = f"below {percent(rows.proved / sum(rows))}" if rows.unbroken else "lower"
        sentences += [f"It is proved that no such attack takes these rows {limit}{hedge}."]
        shots = enough_for_most(proof.robust_shots_needed[proof.certified])
        if not proof.shots and shots > _MANY_SHOTS:
            sentences += [
                f"That is for exact values, and would take about {float(f'{shots:.2g}'):,.0f} shots."
            ]
    elif rows.unbroken:
        sentences += [
            f"Nothing is proved{' at this size' if audit.proof else ''}, so a stronger attack may do more."
        ]
    if found := evaluation.warnings:
        sentences += [f"Read the {counted(len(found), 'warning')} below before you rely on this."]
    return " ".join(sentences)


def _change(evaluation: Evaluation) -> str:
    clean, attacked = percent(evaluation.clean_accuracy), percent(evaluation.robust_accuracy)
    verb = "falls" if evaluation.robust_accuracy < evaluation.clean_accuracy else "goes"  # as shots vary
    return f"stays at {clean}" if clean == attacked else f"{verb} from {clean} to {attacked}"


def _stealing(audit: AuditRecord) -> Answer:
    if audit.theft is None:
        return Answer(_STOLEN, "Not tested.", "unknown", audit.no_theft or "", None)
    *others, theft = audit.theft.audits
    if theft.kind == "sealed" and others:
        *gains, last = (
            f"{_gain(each)} {_PROTECTED.get(each.kind, 'if unprotected')}" for each in audit.theft.audits
        )
        reason = (
            f"On {audit.theft.data.name}, stolen circuits give a thief with "
            f"{counted(theft.headline.labels, 'label')} a class {', '.join(gains)} and {last}."
        ) + "".join(f" {_leak(each)}" for each in others if each.kind == "stiq")
        return Answer(_STOLEN, "Yes, unless it is sealed.", "mixed", reason, steps.seal(audit))
    step = steps.ration if theft.kind == "sealed" else steps.seal
    return stolen(theft)._replace(step=step(audit))


def stolen(theft: TheftAudit) -> Answer:
    """Say whether one model can be stolen."""
    gain, answer = theft.headline, partial(Answer, _STOLEN, step=None)
    measured = (
        f"With {counted(gain.labels, 'label')} a class, a thief reaches {percent(gain.thief_accuracy)} with "
        f"the {'circuits' if theft.n_shares > 1 else 'circuit'} and {percent(gain.control_accuracy)} "
        f"without: {_gain(theft)}."
    )
    if theft.kind == "sealed":
        return answer("Not from its circuits.", "good", f"They never depend on your labels. {measured}")
    if theft.kind == "stiq":
        return answer("In part.", "mixed", f"{_leak(theft)} {measured}")
    return answer("Yes, if it is hosted.", "bad", f"Whoever runs its circuit sees its weights. {measured}")


def _gain(theft: TheftAudit) -> str:
    return f"a gain of {points(theft.advantage)[1:]} points" if theft.interval.low > 0 else "no clear gain"


def _leak(theft: TheftAudit) -> str:
    return (
        f"With no labels, one STIQ share and its head reach {percent(theft.leak or 0)}; "
        f"chance is {percent(theft.chance)}."
    )
