"""A site's log density, split into as many terms as its distribution has independent entries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent

from pyro_devguide._pyro import mask_of
from pyro_devguide.model.masks import Mask

_WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution)


class Entries(NamedTuple):
    """A site's distribution without its wrappers, and the mask over that one's batch.

    The last ``summed`` dimensions of that batch belong to the site's event.
    """

    base: Any
    mask: Tensor | bool
    summed: int
    shape: torch.Size
    value: Tensor

    @staticmethod
    def unwrapped(fn: Any) -> Any:
        while isinstance(fn, _WRAPPERS):
            fn = fn.base_dist
        return fn

    @classmethod
    def of(cls, site: Any) -> Entries:
        fn = base = site["fn"]
        is_on = site["mask"] is not False
        while isinstance(base, _WRAPPERS):
            is_on &= not (isinstance(base, MaskedDistribution) and mask_of(base) is False)
            base = base.base_dist
        value, tied = torch.as_tensor(site["value"]), len(base.event_shape)
        whole = fn.batch_shape + fn.event_shape
        shape = torch.broadcast_shapes(
            whole[: len(whole) - tied], value.shape[: max(0, value.dim() - tied)]
        )
        mask = Mask.of(site) if is_on else None
        kept = is_on if mask is None else mask.kept.to(value.device)
        if isinstance(kept, Tensor):
            shape = torch.broadcast_shapes(shape, kept.shape)
        return cls(base, kept, len(fn.event_shape) - tied, shape, value)

    def log_prob(self, extra: Tensor | None = None) -> Tensor:
        """Unscaled, and 0 where masked. ``extra`` is added before the mask."""
        if self.mask is False:
            return torch.zeros((), device=self.value.device).expand(self.shape)
        terms = self.base.log_prob(self.value)
        terms = terms if extra is None else terms + extra
        return (terms if self.mask is True else terms.where(self.mask, 0.0)).expand(self.shape)
