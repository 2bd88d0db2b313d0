"""What each finding says. `checks` and `protocol` decide when."""

from typing import Literal

from bulwarq.results.finding import Finding

_ESCALATED = "The long gradient-free attacks ran on every sample still standing, and they decide."

_WORDING: dict[str, tuple[Literal["warning", "note"], str, str, str]] = {
    "constant": (
        "warning",
        "The model ignores its input",
        "Its output is the same for every input tried, so nothing can fool it and its robustness means "
        "nothing. A common cause is RZ encoding on |0> with no H before it.",
        "It was attacked all the same. Fix the model before you use these figures.",
    ),
    "one-class": (
        "warning",
        "The model predicts one class only",
        "It gives all {count} samples the same class, though their labels differ. Such a model is hard to "
        "fool because it has learnt nothing. Adversarial training at too large an eps does this.",
        "It was attacked in full. Read the results for each class, not the total.",
    ),
    "unused-features": (
        "note",
        "Some features have no influence",
        "{count} of {total} features changed no output at the points tried (numbered from 0: {first}). "
        "Either training switched them off, or the encoding drops them.",
        "The attacks were still free to move them.",
    ),
    "real-changes-only": (
        "note",
        "Only real changes were tried",
        "The inputs are real amplitudes, or could be, and the attacks kept them real. An attacker who can "
        "reach the state itself can also change its complex phases, and may break more samples.",
        "If the rows are quantum states, load them as states and use the Infidelity threat.",
    ),
    "phase-dependent": (
        "warning",
        "The model depends on the global phase",
        "Its output changes when a state is multiplied by a phase, which leaves the state the same. An "
        "attacker could use that at no cost in fidelity.",
        "The attacks kept each sample's own phase. Make the model independent of it.",
    ),
    "no-gradients": (
        "warning",
        "The model gives no gradients",
        "Autograd cannot reach its input, which stops gradient attacks but not an attacker.",
        _ESCALATED,
    ),
    "nan-gradients": (
        "warning",
        "Gradients are NaN or infinite",
        "They are at {count} of {total} points tried, where gradient attacks stall and flatter the model.",
        _ESCALATED,
    ),
    "zero-gradients": (
        "warning",
        "Gradients are zero",
        "They are at {count} of {total} points tried, as after rounding or a saturated softmax. Gradient "
        "attacks stall there and flatter the model.",
        _ESCALATED,
    ),
    "wrong-gradients": (
        "warning",
        "Gradients disagree with finite differences",
        "They do at {count} of {total} points tried, at every step size, so they mislead gradient attacks.",
        _ESCALATED,
    ),
    "gradient-free-wins": (
        "warning",
        "A gradient-free attack beat the gradient attacks",
        "It broke {count} of the {total} samples that they had left standing. The gradients may be masked, "
        "and an attack made for this model could break more.",
        _ESCALATED,
    ),
    "batch-dependent": (
        "warning",
        "A batch differs from a loop over its rows",
        "The {what} for one sample depend on the others in its batch.",
        "Every sample was run on its own.",
    ),
    "random": (
        "note",
        "The model is random",
        "A logit varies by about {noise:.2g} between runs on the same input, so one run can mislead.",
        "Shorter attacks followed the mean of {repeats} runs, and were scored on {draws} fresh ones.",
    ),
    "probabilities": (
        "note",
        "The model returns probabilities",
        "Its outputs were read as probabilities, not logits. A single one gives class 1 above 0.5.",
        "The attacks worked on their logarithms.",
    ),
    "unanswered": (
        "warning",
        "The model has no answer for some inputs",
        "It gave NaN for, or refused, some inputs near the samples, such as all-zero amplitudes.",
        "Those inputs were not counted as successful attacks.",
    ),
    "proof-contradicted": (
        "warning",
        "An attack broke a sample that was marked as proved",
        "It broke {count} of them, so the proof does not hold for this model and threat.",
        "They count as broken. Do not rely on the proof.",
    ),
}

UNTRUSTED_GRADIENTS = {
    "no-gradients",
    "nan-gradients",
    "zero-gradients",
    "wrong-gradients",
    "gradient-free-wins",
}


def finding(code: str, **details: object) -> Finding:
    """Return the finding named `code`, with `details` filled into its text."""
    severity, title, meaning, action = _WORDING[code]
    return Finding(
        code=code,
        severity=severity,
        title=title,
        meaning=meaning.format(**details),
        action=action.format(**details),
    )
