"""An audit's verdict and figures for a terminal."""

from textwrap import indent

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bulwarq.report.verdict import Answer, answers
from bulwarq.report.words import compared, threat_in_full
from bulwarq.results.audit import AuditRecord
from bulwarq.text import counted, percent, span, visible

_COLOURS = {"bad": "red", "mixed": "yellow", "good": "green", "unknown": "default"}


def summary(audit: AuditRecord) -> RenderableType:
    """Return what to print after an audit. Every string is a `Text`, so that none is read as markup."""
    fooling, stealing = answers(audit)
    notes = [threat_in_full(audit.evaluation.threat, audit.data)]
    notes += [audit.robustness.no_proof] if audit.robustness.no_proof else []
    details = Group(
        _accuracies(audit),
        "",
        *(Text(visible(note), "dim") for note in notes),
        *(
            Text(visible(f"Warning: {found.title}. {found.meaning}"), "yellow")
            for found in audit.evaluation.warnings
        ),
    )
    return Group("", _answer(fooling), "", _answer(stealing), "", details, "")


def next_steps(audit: AuditRecord) -> list[str]:
    """Return each step's advice and command, which must be printed unwrapped so that they can be copied."""
    steps = [answer.step for answer in answers(audit) if answer.step]
    return [visible(f"Next: {step.advice}\n{indent(step.code, '  ')}".strip()) for step in steps]


def _answer(answer: Answer) -> RenderableType:
    heading = Text.assemble((f"{answer.question} ", "bold"), (answer.word, f"bold {_COLOURS[answer.tone]}"))
    return Group(heading, Text(visible(answer.reason)))


def _accuracies(audit: AuditRecord) -> Table:
    table = Table(counted(audit.data.n_test, "test row"), box=None, pad_edge=False)
    columns = []
    for name, robustness in compared(audit).items():
        table.add_column(name or "Accuracy", justify="right")
        table.add_column("95% interval", style="dim", header_style="dim")
        evaluation, proof = robustness.evaluation, robustness.proof
        columns.append(
            [
                (percent(evaluation.clean_accuracy), span(evaluation.clean_interval)),
                (percent(evaluation.robust_accuracy), span(evaluation.robust_interval)),
                (percent(proof.certified_accuracy), span(proof.certified_interval))
                if proof
                else ("none", ""),
            ]
        )
    for row, *cells in zip(
        ("No attack", "Attacked (upper bound)", "Proved (lower bound)"), *columns, strict=True
    ):
        table.add_row(row, *(cell for pair in cells for cell in pair))
    return table
