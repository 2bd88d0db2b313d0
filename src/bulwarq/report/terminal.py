"""An audit's verdicts and figures for a terminal."""

from collections.abc import Iterator, Sequence
from textwrap import indent

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bulwarq.output.text import visible
from bulwarq.results.finding import Answer, Finding

_COLOURS = {"bad": "red", "mixed": "yellow", "good": "green", "unknown": "default"}


def summary(answers: Sequence[Answer]) -> RenderableType:
    """Return what to print after an audit. Every string is a `Text`, so that none is read as markup."""
    verdicts = (line for answer in answers for line in _verdict(answer))
    return Group("", *verdicts, *(line for answer in answers for line in _details(answer)))


def next_step(step: Finding) -> str:
    """Return advice and its command, which must be printed unwrapped so that it can be copied."""
    return visible(f"Next: {step.action}\n{indent(step.command, '  ')}".strip())


def _verdict(answer: Answer) -> Iterator[RenderableType]:
    yield Text.assemble((f"{answer.question} ", "bold"), (answer.word, f"bold {_COLOURS[answer.tone]}"))
    yield Text(visible(answer.reason))
    if answer.untested:
        yield Text(visible(answer.untested), "dim")
    yield ""


def _details(answer: Answer) -> Iterator[RenderableType]:
    if answer.table:
        headings, *rows = ([Text(visible(cell)) for cell in row] for row in answer.table)
        table = Table(box=None, pad_edge=False)
        table.add_column(headings[0])
        for heading in headings[1:]:
            faint = "dim" if "interval" in heading else None
            table.add_column(heading, justify="left" if faint else "right", style=faint, header_style=faint)
        for row in rows:
            table.add_row(*row)
        yield from (table, "")
    for finding in answer.findings:
        if finding.severity == "warning":
            yield Text(visible(f"Warning: {finding.title}. {finding.meaning}"), "yellow")
        else:
            yield Text(visible(finding), "dim")
    if answer.findings:
        yield ""
