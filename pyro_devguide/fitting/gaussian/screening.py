"""Picks, from very many points, the few from which a search for modes should climb."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_SHORTLIST = 512
_MOST_COLUMNS = 64  # That distances are taken over.


def scattered(prior: Tensor, guesses: Tensor, count: int) -> Tensor:
    """``count`` points: mostly draws from the ``prior``, and some around the first guess.

    Under a vague prior nearly all draws are absurd, so the others lie at every distance.
    """
    prior, centre = prior[: count - count // 4], guesses[0]
    reach = 1 + (torch.cat([guesses, prior[:64]]) - centre).abs().median(0).values
    noise = torch.randn_like(centre.expand(count - len(prior), -1))
    return torch.cat([prior, centre + 2 * noise * reach ** torch.rand_like(noise[:, :1])])


def crossed(points: Tensor, modes: Sequence[Tensor]) -> Tensor:
    """Known modes, each with a few of its entries taken from one of ``points``.

    The other entries then fit the data already, so that a better frequency, say, shows at once.
    """
    known = torch.stack(list(modes))
    parents = known[torch.randint(len(known), (len(points),), device=points.device)]
    order = torch.rand_like(points)
    shares = (3 / points.shape[1]) * torch.rand_like(order[:, :1])
    return points.where((order < shares) | (order == order.amin(1, keepdim=True)), parents)


def promising(points: Tensor, values: Tensor, count: int) -> Tensor:
    """Up to ``count`` of the points whose ``values`` are high, the highest first.

    Half are those that lie farthest from any better point, and so mark distinct hills
    (nearest-better clustering). The rest each won among an equal share of the points.
    """
    values = values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    best = values.topk(min(_SHORTLIST, max(len(values) // 4, 1))).indices
    columns = points[:, :: -(-points.shape[1] // _MOST_COLUMNS)]
    ranks = columns.argsort(0).argsort(0)[best].to(points.dtype)
    is_better = torch.ones(len(best), len(best), dtype=torch.bool, device=points.device).tril(-1)
    gaps = torch.cdist(ranks, ranks).where(is_better, torch.inf).amin(1)
    apart = best[gaps.topk(min(count - count // 2, len(best))).indices]
    size = len(values) // max(count // 2, 1)
    groups = values[: size * (count // 2)].view(count // 2, size)
    winners = groups.argmax(1) + size * torch.arange(count // 2, device=points.device)
    chosen = torch.cat([apart, winners]).cpu().unique().to(points.device)
    chosen = chosen[values[chosen] > -torch.inf]
    return points[chosen[values[chosen].argsort(descending=True)]]
