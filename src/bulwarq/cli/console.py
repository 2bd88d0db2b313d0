"""What the person at the terminal reads. Messages go to standard error, and results to standard output."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from typer import echo, secho

from bulwarq.text import visible

if TYPE_CHECKING:
    from bulwarq.results.audit import AuditRecord


def say(message: object, colour: str | None = None) -> None:
    """Print a message. Markup and escape codes in it stay text."""
    secho(visible(message), fg=colour, err=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


def show_audit(audit: "AuditRecord", page: Path, *, guarded: bool = False) -> None:
    """Print the verdict, the figures, what to run next, and where the report is.

    A `guarded` audit has a threshold for proofs already, so none is suggested.
    """
    from rich.console import Console

    from bulwarq.report.terminal import next_steps, summary

    Console().print(summary(audit))
    steps = [step for step in next_steps(audit) if not (guarded and "--min-certified-accuracy" in step)]
    echo("\n".join([*steps, "", visible(f"The report is in {page}")]))
