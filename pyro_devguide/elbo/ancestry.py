"""Sets of sample sites that share their structure.

In a chain of n sites, the sets of sites that each cost depends on hold n^2 / 2 members in all.
Here a set is a disjoint union of older sets, so the chain takes n nodes, and a cost that is handed
down from a set to its parts reaches each member exactly once.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

_serials = count()


class Ancestry:
    """An immutable, non-empty set of site numbers. ``None`` stands for the empty set.

    The members lie in ``range(low, high)``. ``gaps`` has a bit for each number in that range that
    is missing, so the usual unbroken run takes constant space. ``layer`` is the highest among the
    members, and ``serial`` is larger than that of any part.
    """

    __slots__ = ("gaps", "high", "layer", "low", "parts", "serial")

    def __init__(
        self, low: int, members: int = 1, layer: int = 0, parts: tuple[Ancestry, ...] = ()
    ) -> None:
        width = members.bit_length()
        self.low, self.high, self.gaps = low, low + width, members ^ ((1 << width) - 1)
        self.layer, self.parts, self.serial = layer, parts, next(_serials)

    def bits(self, origin: int) -> int:
        """The members as a bit mask in which site ``origin`` is the lowest bit."""
        return (((1 << (self.high - self.low)) - 1) ^ self.gaps) << (self.low - origin)


def union(a: Ancestry | None, b: Ancestry | None) -> Ancestry | None:
    """The union of two sets: one of the two themselves, if it contains the other."""
    if a is None or b is None or a is b:
        return a or b
    if a.high - a.low < b.high - b.low:
        a, b = b, a
    if not a.gaps and a.low <= b.low and b.high <= a.high:
        return a
    low = min(a.low, b.low)
    in_a, in_b = a.bits(low), b.bits(low)
    members = in_a | in_b
    if members in (in_a, in_b):
        return a if members == in_a else b
    parts, pending = [a], [b]
    while pending:
        part = pending.pop()
        bits = part.bits(low)
        if not bits & in_a:
            parts.append(part)
        elif bits & ~in_a:
            pending.extend(part.parts)
    return Ancestry(low, members, max(a.layer, b.layer), tuple(parts))


def wholes_first(sets: Iterable[Ancestry]) -> list[Ancestry]:
    """The given sets and all their parts, each set before any of its parts."""
    found = set(sets)
    pending = list(found)
    while pending:
        fresh = [part for part in pending.pop().parts if part not in found]
        found.update(fresh)
        pending.extend(fresh)
    return sorted(found, key=lambda node: -node.serial)
