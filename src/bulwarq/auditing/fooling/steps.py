"""What to run next against being fooled."""

from pathlib import PurePath

from bulwarq.auditing.commands import command, new_model, python, training, unused_name
from bulwarq.auditing.fooling.thresholds import safe_threshold
from bulwarq.results.audit import AuditRecord, Robustness
from bulwarq.results.finding import Finding, advice


def harden(audit: AuditRecord, *, again: bool = False) -> Finding:
    action, run = "Train it against this attack, then audit it afresh.", audit.invocation
    if again:
        action = "Train it further against this attack, or check that the real threat is this large."
    if run is None:
        code = python(audit, "bq.train(model, data, defense=bq.defenses.Adversarial(threat))")
        return training(audit, "harden", action, code)
    options = "--defense", "adversarial", *run.threat
    if ".py:" in run.model:  # the command line cannot save a module of the user's own
        action = "Train your module with bq.defenses.Adversarial as its loss. This trains one to compare."
        return training(audit, "harden", action, new_model("train", run, "hardened", *options))
    output = unused_name(f"{PurePath(run.model).stem}-hardened")
    code = command("train", *run.data, "--from", run.model, *options, "-o", output)
    return training(audit, "harden", action, code)


def prove(audit: AuditRecord, result: Robustness) -> Finding:
    action, run = "An attack that fails proves nothing. Train a provable model.", audit.invocation
    if run is None and result.proof is None:
        code = "bq.certify_smoothed(model, data.x_test, data.y_test, sigma=threat.eps, scale=threat.scale)"
        return advice(
            "smooth", "This model admits no exact proof. Smoothing covers any model.", python(audit, code)
        )
    if run is None:
        code = "provable = bq.models.reuploading(data)\n"
        code += "bq.train(provable, data, defense=bq.defenses.Certified(threat))"
        return training(audit, "prove", action, python(audit, code))
    options = "--defense", "certified", *run.threat
    return training(audit, "prove", action, new_model("train", run, "certified", *options))


def guard(audit: AuditRecord, result: Robustness, opening: str) -> Finding:
    action, run = f"{opening} make your tests fail if it slips.", audit.invocation
    least = f"{safe_threshold(result, audit.data):g}"
    if run is None:
        code = f"bq.audit(model, data, threat, theft=False).require(min_certified_accuracy={least})"
        return advice("guard", action, python(audit, code))
    options = *run.threat, "--min-certified-accuracy", least, "--no-theft", "--out", "check"
    return advice("guard", action, command("audit", run.model, *run.data, *options))
