"""`bulwarq study`: run a grid of experiments from one file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import bulwarq as bq
from bulwarq.cli.console import say
from bulwarq.output.text import counted
from bulwarq.report import PAGE


def study(
    path: Annotated[Path, Argument(metavar="STUDY.toml", help="The study file.", show_default=False)],
    out: Annotated[Path, Option(metavar="DIR", help="Where results are kept. A second run resumes from it.")],
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on.")] = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Local processes.", show_default="one per core")
    ] = None,
) -> None:
    """Run a grid of data sets, models, defences, threats and seeds."""
    result = bq.run_study(path, out, scheduler=scheduler, workers=workers)
    for failure in result.failures:
        cell = failure.cell
        threat = f", {cell.threat}" if cell.threat else ""
        say(f"Failed: {cell.variant} on {cell.data}{threat}, seed {cell.seed}. {failure.text}", "red")
    say(f"Ran {counted(result.computed, 'step')} and reused {result.reused:,}. The report is in {out / PAGE}")
    if result.failures:
        raise Exit(1)
