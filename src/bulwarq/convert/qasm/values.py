"""The classical values of OpenQASM 3, and its arithmetic. A faulty program raises Python's own errors."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from qiskit.circuit import ParameterExpression

from bulwarq.errors import LimitError, UnsupportedError

MAX_TERMS = 2_000
CONSTANTS = {"pi": math.pi, "π": math.pi, "tau": math.tau, "τ": math.tau, "euler": math.e, "ℇ": math.e}
MEASURED = object()  # the value of a bit that only a run can tell


@dataclass(frozen=True)
class Qubit:
    """A qubit, which a program cannot mistake for a number."""

    index: int


@dataclass(frozen=True)
class Formula:
    """A number that depends on the inputs. Its terms are counted, since a loop can double them each time."""

    expression: ParameterExpression
    n_terms: int = 1


class Angle(float):
    """A constant of type `angle`, whose arithmetic wraps around at 2 pi."""


class Bits(list[Any]):
    """A register of bits, with the least significant first."""


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 64:
        raise OverflowError("an integer is larger than 64 bits")
    return base**exponent


def _xor(left: Any, right: Any) -> int:
    if not (isinstance(left, int) and isinstance(right, int)):
        raise TypeError("^ is the exclusive or of two integers in OpenQASM 3. Write a power as **")
    return left ^ right


# These also take Qiskit's parameters.
_SMOOTH: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": _power,
    "unary -": operator.neg,
    "sqrt": lambda value: value**0.5,
    "abs": abs,
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "exp", "log")},
    **{name: getattr(np, name) for name in ("arcsin", "arccos", "arctan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},  # as Qiskit spells them
    "sign": lambda value: value.sign() if isinstance(value, ParameterExpression) else float(np.sign(value)),
}
_DISCRETE: dict[str, Callable[..., Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "mod": operator.mod,
    "floor": lambda value: float(math.floor(value)),
    "ceiling": lambda value: float(math.ceil(value)),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "unary !": operator.not_,
    "&": operator.and_,
    "|": operator.or_,
    "^": _xor,
    "<<": lambda value, places: value * _power(2, places),
    ">>": operator.rshift,
}


def calculate(name: str, *operands: Any) -> Any:
    """Apply an operator or a built-in function."""
    function = _SMOOTH.get(name) or _DISCRETE.get(name)
    if function is None:
        raise ValueError(f"{name!r:.40} is not a function or an operator that an import knows")
    if isinstance(function, np.ufunc) and len(operands) != 1:
        raise TypeError(f"{name} takes one argument")
    if name in _SMOOTH and any(isinstance(operand, Formula) for operand in operands):
        n_terms = 1 + sum(getattr(operand, "n_terms", 1) for operand in operands)
        if n_terms > MAX_TERMS:
            raise LimitError(f"an angle has more than {MAX_TERMS:,} terms, the most that an import takes")
        return Formula(
            function(*(o.expression if isinstance(o, Formula) else number(o) for o in operands)), n_terms
        )
    with np.errstate(all="ignore"):
        result = function(*map(number, operands))
    if isinstance(result, int) and result.bit_length() > 64:
        raise OverflowError("an integer is larger than 64 bits")
    is_complex = any(isinstance(operand, complex) for operand in operands)
    if not is_complex and (isinstance(result, complex) or not math.isfinite(result)):
        raise ValueError(f"{name} of {', '.join(map(str, operands))} is not a finite real number")
    angles = [isinstance(operand, Angle) for operand in operands]
    wraps = any(angles) if name in ("+", "-", "*", "unary -") else name == "/" and angles == [True, False]
    return Angle(result % math.tau) if wraps else result


def number(value: Any) -> Any:
    """Return a number that is known before the circuit runs."""
    if isinstance(value, int | float | complex):
        return value
    if isinstance(value, Bits):
        return sum(number(bit) << place for place, bit in enumerate(value))
    if value is MEASURED:
        raise UnsupportedError(
            "it has classical control on a measured bit, and only unitary circuits can be imported. Remove it"
        )
    if isinstance(value, Formula):
        raise UnsupportedError(
            f"{value.expression!s:.40} depends on an input, where a constant is needed. "
            "An input can only enter the angles of gates, through smooth functions"
        )
    raise TypeError("a variable has no value yet" if value is None else "a single number is needed")


def integer(value: Any) -> int:
    """Return a constant whole number."""
    if not isinstance(value := number(value), int):
        raise TypeError(f"an integer is needed, not {value}")
    return value


def angle(value: Any) -> float | ParameterExpression:
    """Return a gate's argument as Qiskit takes it."""
    if isinstance(value, Formula):
        return value.expression
    if not math.isfinite(value := float(number(value))):
        raise ValueError(f"an angle is {value}")
    return value


def converted(value: Any, kind: str, width: int | None) -> Any:
    """Return a value as a variable holds it. `kind` is the name of the parser's class for its type."""
    if kind == "BitType":
        if isinstance(value, Bits) and width == len(value):
            return Bits(value)
        if value is MEASURED:
            return value if width is None else Bits([value] * width)
        bits = integer(value)
        return bits & 1 if width is None else Bits(bits >> place & 1 for place in range(width))
    if value is MEASURED or (isinstance(value, Formula) and kind in ("FloatType", "AngleType")):
        return value
    value = number(value)
    if kind == "AngleType":
        if (width or 32) < 32:
            raise UnsupportedError(f"angle[{width}] rounds its arithmetic. Declare it as a float")
        return Angle(value % math.tau)
    if kind in ("IntType", "UintType"):
        span = 2 ** min(width or 64, 64)
        lowest = 0 if kind == "UintType" else -span // 2
        return (int(value) - lowest) % span + lowest
    return {"FloatType": float, "BoolType": bool, "ComplexType": complex}[kind](value)


def positions(index: int | slice | list[int], length: int) -> int | list[int]:
    """Return the places that an index picks. A slice includes its end."""
    if isinstance(index, list):
        return [place for one in index for place in np.ravel(positions(one, length)).tolist()]
    if isinstance(index, slice):
        step = 1 if index.step is None else index.step
        end = index.stop
        if end is not None:
            end += (length if end < 0 else 0) + (1 if step > 0 else -1)
        return list(range(length)[index.start : None if end == -1 and step < 0 else end : step])
    if not -length <= index < length:
        raise IndexError(f"the index {index} is outside a register or array of size {length}")
    return index
