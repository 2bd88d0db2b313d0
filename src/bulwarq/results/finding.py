"""What a result tells its reader beyond its figures."""

from typing import Literal, NamedTuple

from bulwarq.results.base import Record


class Finding(Record):
    """Something to know or to do.

    A warning means that the figures may flatter the model, a note helps to read them, and advice is a next
    step. The `code` is stable, for programs, and the rest is for people.
    """

    code: str
    severity: Literal["warning", "note", "advice"]
    title: str = ""
    meaning: str = ""
    action: str = ""  # what was done about it, or what to do
    command: str = ""  # a shell command or Python that does it, and runs as it stands

    def __str__(self) -> str:
        return " ".join(filter(None, (self.title and f"{self.title}.", self.meaning, self.action)))


TRAINING_ROWS_SCORED = Finding(
    code="training-rows",
    severity="warning",
    title="Training rows were scored",
    meaning="Every test row repeats a training row, so the figures say nothing about new inputs.",
    action="Give rows that the model has not seen.",
)


def advice(code: str, action: str, command: str = "") -> Finding:
    """Return a next step."""
    return Finding(code=code, severity="advice", action=action, command=command)


class Answer(NamedTuple):
    """The verdict on one question of an audit, with all that a terminal shows of it."""

    question: str
    word: str  # the answer in a few words
    tone: Literal["bad", "mixed", "good", "unknown"]
    reason: str
    untested: str = ""  # what the verdict says nothing about
    step: Finding | None = None
    findings: tuple[Finding, ...] = ()
    table: tuple[tuple[str, ...], ...] = ()  # the main figures; the first row holds the headings

    def __str__(self) -> str:
        return " ".join(filter(None, (self.question, self.word, self.reason, self.untested)))
