"""The costs downstream of each site, per plate element, in one pass over the ancestries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from pyro_devguide.elbo.accumulator import beside
from pyro_devguide.elbo.ancestry import Ancestry, wholes_first
from pyro_devguide.elbo.costs import Cost, PlateDim

Plates = frozenset[PlateDim]


def downstream_costs(
    costs: Iterable[Cost],
    site_plates: Sequence[Plates],
    crossings: Iterable[tuple[Ancestry, Plates]],
) -> dict[int, Tensor]:
    """Map each site number to the detached sum of the costs that depend on that site.

    A cost stays split along the plates that it shares with the site, and is summed along the rest.
    Each crossing says that some sites reach later costs by a way that lies only in the given
    plates; along their other plates, every element may affect every cost.
    """
    site_plates = _uncrossed(site_plates, crossings)
    first_site: dict[PlateDim, int] = {}
    for number, plates in enumerate(site_plates):
        for plate in plates:
            first_site.setdefault(plate, number)

    held: dict[Ancestry, dict[Plates, Tensor]] = defaultdict(dict)

    def hand_to(sites: Ancestry, plates: Plates, value: Tensor) -> None:
        if sites.parts:  # Dropping plates that no member is in keeps long chains linear.
            kept = frozenset(p for p in plates if first_site.get(p, sites.high) < sites.high)
        else:
            kept = plates & site_plates[sites.low]
        value, sums = sum_to_plates(value, kept), held[sites]
        sums[kept] = _add(sums[kept], value) if kept in sums else value

    for cost in costs:
        if cost.ancestry is not None:
            value = cost.value.detach()
            hand_to(cost.ancestry, cost.plates, -value if cost.negated else value)

    result: dict[int, Tensor] = {}
    for sites in wholes_first(held):
        for plates, value in held.pop(sites, {}).items():
            for part in sites.parts:
                hand_to(part, plates, value)
            if not sites.parts:
                number = sites.low
                result[number] = _add(result[number], value) if number in result else value
    return result


def sum_to_plates(value: Tensor, plates: Plates) -> Tensor:
    """Sum over every dim but those of ``plates``, which keep their positions from the right."""
    kept = [dim for _, dim in plates if -dim <= value.dim()]
    if not kept:
        return value.sum() if value.dim() else value
    dims = [d for d in range(-value.dim(), 0) if d not in kept and value.shape[d] != 1]
    if dims:
        value = value.sum(dims, keepdim=True)
    return value if value.dim() == -min(kept) else value.reshape(value.shape[min(kept) :])


def _add(a: Tensor, b: Tensor) -> Tensor:
    return b + beside(a, b) if a.is_cpu else a + beside(b, a)


def _uncrossed(
    site_plates: Sequence[Plates], crossings: Iterable[tuple[Ancestry, Plates]]
) -> list[Plates]:
    allowed: dict[Ancestry, Plates] = {}
    for sites, plates in crossings:
        allowed[sites] = plates & allowed.get(sites, plates)
    result = list(site_plates)
    for sites in wholes_first(allowed):
        for part in sites.parts:
            allowed[part] = allowed[sites] & allowed.get(part, allowed[sites])
        if not sites.parts:
            result[sites.low] &= allowed[sites]
    return result
