"""What the report calls things, and how it states a threat."""

import math
import re
from collections.abc import Callable

from torch import Tensor

from bulwarq.kinds import KINDS
from bulwarq.output.text import counted, number, percent
from bulwarq.results.audit import DataRecord, ModelRecord
from bulwarq.results.base import ThreatRecord
from bulwarq.results.certification import Certification

NORMS = {"linf": "L∞", "l2": "L2", "infidelity": "infidelity"}
ACCESS = {
    "circuit": "Circuit stolen",
    "circuit and head": "Circuit and head stolen",
    "all circuits": "All circuits stolen",
    "all circuits and heads": "All circuits and heads stolen",
}
METHODS = {
    "lipschitz": "the Lipschitz bound",
    "angle": "the angle bound",
    "second order": "the second-order bound",
    "branch and bound": "branch and bound",
    "exact": "the exact solution",
}
_ATTACKS = {"verifier": "The verifier's search", "linear": "One linear step", "apgd": "APGD", "spsa": "SPSA"}
_PROTECTIONS = {"stiq": "STIQ", "sealed": "Sealed"}


def shots_needed(proof: Certification) -> str:
    """Say how many shots keep most predictions right, or nothing if no prediction has a margin."""
    cases = {
        "Nine in ten right answers need at most {} to stay right": proof.shots_needed[
            proof.predictions == proof.labels
        ],
        "Under attack, nine in ten proved rows need at most {}": proof.robust_shots_needed[proof.certified],
    }
    return "".join(
        f"{sentence.format(counted(most, 'shot'))} with probability {percent(proof.confidence)}. "
        for sentence, shots in cases.items()
        if (most := enough_for_most(shots))
    )


def enough_for_most(shots: Tensor) -> int:
    """Return the shots that nine in ten rows need at most, or 0 if there is no such number."""
    most = float(shots.sort().values[math.ceil(0.9 * len(shots)) - 1]) if len(shots) else 0
    return math.ceil(most) if math.isfinite(most) else 0


def phrases(line: str) -> list[str]:
    """Cut a line of code where it may wrap, which is never between an option and its value."""
    return re.findall(r"--?\w\S* [^- ][^ ]*|[^ (]+\(?|.", line)


def attack_name(attack: str) -> str:
    return _ATTACKS.get(attack, attack.replace("-", " ").capitalize())


def model_name(model: ModelRecord) -> str:
    return KINDS[model.kind].title if model.kind in KINDS else model.kind


def protection_name(protection: str) -> str:
    return _PROTECTIONS.get(protection, "Unprotected")


def threat_name(threat: ThreatRecord) -> str:
    return f"{NORMS[threat.norm]} eps {number(threat.eps)}"


def reaches(threat: ThreatRecord, data: DataRecord) -> list[float]:
    """Return the furthest that each feature may move, in its own units."""
    scales = threat.scale if isinstance(threat.scale, tuple) else [threat.scale] * len(data.spans)
    return [threat.eps * scale for scale in scales]


def threat_in_brief(threat: ThreatRecord, data: DataRecord) -> str:
    """Return a phrase such as 'changes of up to 10% of each pixel's range'."""
    if data.states:
        return f"changes that keep a fidelity of at least {1 - threat.eps:.12g} with the true state"
    noun, fractions = _noun(data), _fractions(threat, data)
    if not fractions or not _alike(fractions):
        return f"changes within {threat_name(threat)}"
    size, n_fixed = _in_percent(fractions[0]), reaches(threat, data).count(0)
    fixed = f", with {n_fixed:,} of the {len(data.spans):,} inputs fixed" if n_fixed else ""
    if threat.norm == "linf":
        return f"changes of up to {size} of each {noun}'s range{fixed}"
    each = _in_percent(fractions[0] / math.sqrt(len(fractions)))
    return f"changes of total length up to {size} of a {noun}'s range ({each} each if spread evenly){fixed}"


def threat_in_full(threat: ThreatRecord, data: DataRecord) -> str:
    """State a threat in both forms: in the inputs' own units, and as a fraction of their range."""
    if data.states and threat.eps:
        return (
            f"The attacker may replace each state by any pure state whose infidelity with it is at most "
            f"{number(threat.eps)}. A test for the true state then passes with probability at least "
            f"{1 - threat.eps:.12g}."
        )
    noun, every = _noun(data), reaches(threat, data)
    moving, fractions = [reach for reach in every if reach], _fractions(threat, data)
    if not moving:
        return "The attacker may change nothing."
    what = f"each {noun} by up to" if threat.norm == "linf" else f"the {noun}s by a Euclidean length of up to"
    whose = "its" if threat.norm == "linf" else "their"
    sizes = [f"{_extent(fractions, _in_percent)} of {whose} range"] if fractions else []
    sizes += [f"{_extent(moving, number)} in {whose} own units"]
    text = f"The attacker may change {what} {', which is '.join(sizes)}."
    if isinstance(threat.lower, float) and isinstance(threat.upper, float):
        if math.isfinite(threat.lower) or math.isfinite(threat.upper):
            text += f" Values stay between {number(threat.lower)} and {number(threat.upper)}."
    else:
        text += " Values stay within their bounds."
    if fixed := len(every) - len(moving):
        text += f" {fixed:,} of the {len(every):,} inputs cannot be changed."
    return text


def _noun(data: DataRecord) -> str:
    return "pixel" if len(data.input_shape) > 1 else "feature"


def _fractions(threat: ThreatRecord, data: DataRecord) -> list[float]:
    pairs = zip(reaches(threat, data), data.spans, strict=True)
    return [reach / span for reach, span in pairs if reach and span]


def _alike(values: list[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-4)


def _in_percent(fraction: float) -> str:
    return f"{number(100 * fraction)}%"


def _extent(values: list[float], form: Callable[[float], str]) -> str:
    return form(values[0]) if _alike(values) else f"{form(min(values))} to {form(max(values))}"
