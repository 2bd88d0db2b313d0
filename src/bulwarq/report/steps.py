"""What to run after an audit: commands if it came from one, and otherwise Python."""

import itertools
import math
import os
import shlex
from pathlib import PurePath
from typing import NamedTuple

from bulwarq.results.audit import AuditRecord, Invocation


class Step(NamedTuple):
    """What to do next, and code that runs as it stands. Python takes `bq`, `model`, `data` and `threat`."""

    advice: str
    code: str = ""


def harden(audit: AuditRecord) -> Step:
    advice, run = "Train it against this attack, then audit it afresh.", audit.invocation
    if audit.before and audit.before.evaluation.robust_accuracy < audit.robust_accuracy:
        advice = "Train it further against this attack, or check that the real threat is this large."
    if run is None:
        return _training(
            audit, advice, _python(audit, "bq.train(model, data, defense=bq.defenses.Adversarial(threat))")
        )
    options = "--defense", "adversarial", *run.threat
    if ".py:" in run.model:  # the command line cannot save a module of the user's own
        advice = "Train your module with bq.defenses.Adversarial as its loss. This trains one to compare."
        return _training(audit, advice, _new_model("train", run, "hardened", *options))
    output = _unused(f"{PurePath(run.model).stem}-hardened")
    return _training(audit, advice, _command("train", *run.data, "--from", run.model, *options, "-o", output))


def prove(audit: AuditRecord) -> Step:
    advice, run = "An attack that fails proves nothing. Train a provable model.", audit.invocation
    if run is None and audit.proof is None:
        code = "bq.certify_smoothed(model, data.x_test, data.y_test, sigma=threat.eps, scale=threat.scale)"
        return Step("This model admits no exact proof. Smoothing covers any model.", _python(audit, code))
    if run is None:
        code = "provable = bq.models.reuploading(data)\n"
        code += "bq.train(provable, data, defense=bq.defenses.Certified(threat))"
        return _training(audit, advice, _python(audit, code))
    options = "--defense", "certified", *run.threat
    return _training(audit, advice, _new_model("train", run, "certified", *options))


def guard(audit: AuditRecord, opening: str) -> Step:
    assert audit.proof is not None
    advice, run = f"{opening} make your tests fail if it slips.", audit.invocation
    least = f"{math.floor(100 * audit.proof.certified_interval.low) / 100:g}"
    if run is None:
        code = f"assert bq.audit(model, data, threat, theft=False).certified_accuracy >= {least}"
        return Step(advice, _python(audit, code))
    options = *run.threat, "--min-certified-accuracy", least, "--no-theft", "--out", "check"
    return Step(advice, _command("audit", run.model, *run.data, *options))


def seal(audit: AuditRecord) -> Step:
    advice = "Before you host a model, train a sealed one"
    if audit.invocation is None:
        advice += ". Load its data with stratify=False, or it will refuse a remote backend."
        return Step(advice, "pair = bq.train_split(data)")
    return Step(f"{advice}.", _new_model("split", audit.invocation, "sealed"))


def ration(audit: AuditRecord) -> Step:
    advice = "A copy can still be trained on its answers, so limit who may ask, and how often."
    run = audit.invocation
    if run is None or ".py:" in run.model:
        return Step(advice)
    return Step(advice, _command("serve", run.model, "--class-only", "--rate", "10"))


def _training(audit: AuditRecord, advice: str, code: str) -> Step:
    """Give no code if the audit had test rows alone, since it would train on them."""
    if audit.data.n_train:
        return Step(advice, code)
    return Step(f"{advice} Use its training data for that, and keep these rows for testing.")


def _python(audit: AuditRecord, code: str) -> str:
    start = "threat = bq.auditing.relative_threat(data.schema)\n" if audit.default_threat else ""
    return start + code


def _new_model(command: str, run: Invocation, stem: str, *options: str) -> str:
    return _command(command, *run.new_data, *options, "-o", _unused(stem))


def _unused(stem: str) -> str:
    """Return a name that no file here has, since a command replaces its output without asking."""
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.safetensors" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _command(*words: str) -> str:
    return shlex.join(["bulwarq", *words])
