"""Linear algebra over GF(2), with vectors as the bits of Python integers."""

from collections.abc import Iterable, Sequence
from functools import reduce


def parity(bits: int) -> int:
    """Return the sum of the bits, so that `parity(a & b)` is the dot product."""
    return bits.bit_count() & 1


def units(n_bits: int) -> list[int]:
    """Return the unit vectors, smallest first."""
    return [1 << bit for bit in range(n_bits)]


class Span:
    """A subspace that grows one vector at a time and gives coordinates in the vectors it kept."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        self._echelon: dict[int, tuple[int, int]] = {}  # by leading bit: a vector and its coordinates
        for vector in vectors:
            self.add(vector)

    def __len__(self) -> int:
        return len(self.basis)

    def __contains__(self, vector: int) -> bool:
        return not self._reduce(vector)[0]

    def add(self, vector: int) -> bool:
        """Extend the span by `vector`, and say whether that made it larger."""
        rest, coordinates = self._reduce(vector)
        if rest:
            self._echelon[rest.bit_length()] = rest, coordinates | 1 << len(self.basis)
            self.basis.append(vector)
        return bool(rest)

    def coordinates(self, vector: int) -> int:
        """Return the mask of the basis vectors that sum to `vector`, which must lie in the span."""
        return self._reduce(vector)[1]

    def extend(self, vectors: Iterable[int], dimension: int) -> list[int]:
        """Add `vectors` until the span has `dimension`, and return those that made it larger."""
        return [vector for vector in vectors if len(self) < dimension and self.add(vector)]

    def _reduce(self, vector: int) -> tuple[int, int]:
        coordinates = 0
        while row := self._echelon.get(vector.bit_length()):
            vector ^= row[0]
            coordinates ^= row[1]
        return vector, coordinates


def restrict(mask: int, basis: Sequence[int]) -> int:
    """Return the dot products of `mask` with each basis vector, as bits."""
    bits = 0
    for vector in reversed(basis):
        bits += bits + ((mask & vector).bit_count() & 1)
    return bits


def solve(masks: Sequence[int], basis: Sequence[int]) -> tuple[list[int], list[int]]:
    """Split the span of `basis` into vectors dual to `masks`, and a basis of those that all masks miss.

    Dual vector j has dot product 1 with mask j and 0 with the others, if the masks are independent there.
    The second list starts with sums of the earliest vectors.
    """
    images, pivots, null = Span(), [], []
    for vector in basis:
        if images.add(image := restrict(vector, masks)):
            pivots.append(vector)
        else:
            null.append(vector ^ combine(images.coordinates(image), pivots))
    return [combine(images.coordinates(unit), pivots) for unit in units(len(masks))], null


def combine(coordinates: int, basis: Sequence[int]) -> int:
    """Return the sum of the basis vectors that `coordinates` selects."""
    total = 0
    while coordinates:
        place = coordinates.bit_length() - 1
        total, coordinates = total ^ basis[place], coordinates ^ 1 << place
    return total


def in_order(vectors: Iterable[int]) -> list[int]:
    """Return the basis of their span with the smallest vectors, which walks through memory in order."""
    basis: list[int] = []
    for vector in vectors:
        if rest := reduce(lambda left, known: min(left, left ^ known), basis, vector):
            basis = [min(known, known ^ rest) for known in basis] + [rest]
    return sorted(basis)
