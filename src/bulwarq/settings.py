"""Checking typed-in and stored settings, with all problems reported at once."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bulwarq.errors import InputError

M = TypeVar("M", bound=BaseModel)

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def validated(model: type[M], /, **values: Any) -> M:
    """Return `model(**values)`, or raise one `InputError` that lists what is wrong."""
    try:
        return model(**values)
    except ValidationError as error:
        raise InputError(problems(error)) from None


def problems(error: ValidationError) -> str:
    """Put a validation error in plain sentences."""
    sentences = []
    for problem in error.errors():
        place, rule = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        rule, value = rule[0].lower() + rule[1:].removesuffix("."), problem["input"]
        if problem["type"] == "missing":
            sentences.append(f"{place} is missing.")
        elif not place:
            sentences.append(f"{rule[0].upper()}{rule[1:]}.")
        else:
            sentences.append(
                f"In {place}, {rule}." if isinstance(value, dict) else f"{place} is {value!r:.60}: {rule}."
            )
    return " ".join(sentences)
