"""What `train` and `split` share: reading the data, and saving and scoring the model."""

import shlex
from pathlib import Path
from typing import Any

from bulwarq.arguments import given
from bulwarq.backends import Simulator
from bulwarq.cli.console import say, say_notes
from bulwarq.cli.placement import say_spending
from bulwarq.data import Dataset, load_data
from bulwarq.models.base import Classifier
from bulwarq.models.running import backends_of, score
from bulwarq.models.stiq import Stiq
from bulwarq.storage import save
from bulwarq.text import counted, percent


def read(source: str, *, classes: list[str] | None = None, **options: Any) -> Dataset:
    """Load data and print its notes. A lone --classes is a list; repeated, each is one name."""
    names = classes[0].split(",") if classes and len(classes) == 1 else classes
    data = load_data(source, **given(classes=names, **options))
    say_notes(data.notes)
    return data


def finish(model: Classifier, data: Dataset, output: Path, source: str, *audit_options: str) -> None:
    """Save a trained model, then say how it does and how to audit it."""
    save(model, output)
    say(f"Saved {output}.")
    if all(backend.provider is None for backend in backends_of(model)):  # no one asked to pay for a score
        right = percent(score(model, data).accuracy)
        say(f"It is right on {right} of {counted(len(data.x_test), 'test row')}.")
    if isinstance(model, Stiq):
        alone = " and ".join(percent(score(share.on(Simulator()), data).accuracy) for share in model.shares)
        say(f"Alone, its shares are right on {alone}. The audit shows what a thief can make of them.")
    say_spending(model)
    say("Next: " + shlex.join(["bulwarq", "audit", str(output), source, *audit_options, "--out", "report"]))
