"""The chance with which a statistical certificate holds."""

from typing import Annotated

from pydantic import AfterValidator


def _check(confidence: float) -> float:
    # Papers give its complement, alpha, and that taken for a confidence would prove far too much.
    if not 0.5 <= confidence < 1:
        raise ValueError("give the chance of being right, from 0.5 to below 1: 0.999 for alpha 0.001")
    return confidence


Confidence = Annotated[float, AfterValidator(_check)]
