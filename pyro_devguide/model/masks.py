"""Combines a site's masks, from ``poutine.mask`` and ``.mask()``, into one tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent

from pyro_devguide._pyro import mask_of


class Mask(NamedTuple):
    """The entries of a site that count.

    ``kept`` runs over the batch of ``base``, whose last ``event_dim`` dimensions are summed.
    """

    kept: Tensor
    base: Any
    event_dim: int

    @classmethod
    def of(cls, site: Any) -> Mask | None:
        """The tensors from ``poutine.mask`` and ``.mask()`` together, if there are any."""
        fn, event_dim = site["fn"], 0
        kept = site["mask"] if isinstance(site["mask"], Tensor) else None
        while isinstance(fn, Independent | MaskedDistribution | ExpandedDistribution):
            if isinstance(fn, Independent):
                event_dim += (count := fn.reinterpreted_batch_ndims)
                kept = None if kept is None else kept.reshape(kept.shape + (1,) * count)
            elif isinstance(fn, MaskedDistribution) and isinstance(mask := mask_of(fn), Tensor):
                kept = mask if kept is None else kept & mask
            fn = fn.base_dist
        return None if kept is None else cls(kept, fn, event_dim)
