"""Names sites in a message."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_NAMES = 3


def listed(names: Iterable[str]) -> str:
    """The first few distinct names, as in ``'a', 'b', 'c' and 5 more``."""
    shown = [repr(name) for name in dict.fromkeys(names)] or ["the latent sites"]
    if len(shown) > _MOST_NAMES:
        shown[_MOST_NAMES:] = [f"{len(shown) - _MOST_NAMES:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
