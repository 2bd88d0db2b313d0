"""What the person at the terminal reads. Messages go to standard error, and results to standard output."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from typer import echo, secho

from bulwarq.output.text import visible

if TYPE_CHECKING:
    from bulwarq.auditing import Audit


def say(message: object, colour: str | None = None) -> None:
    """Print a message. Markup and escape codes in it stay text."""
    secho(visible(message), fg=colour, err=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


def show_audit(audit: "Audit", page: Path, *, guarded: bool = False) -> None:
    """Print the verdict, the figures, what to run next, and where the report is.

    A `guarded` audit has a threshold for proofs already, so none is suggested.
    """
    from rich.console import Console

    from bulwarq.report.terminal import next_step, summary

    answers = audit.answers
    Console().print(summary(answers))
    steps = [
        next_step(each.step) for each in answers if each.step and not (guarded and each.step.code == "guard")
    ]
    echo("\n".join([*steps, "", visible(f"The report is in {page}")]))
