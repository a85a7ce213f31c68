"""What a model's observed sites were given, and which of those values count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.data.sources import Data
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.kinds import kind_of
from pyro_devguide.model.masks import Mask
from pyro_devguide.model.probes import Broadcasting
from pyro_devguide.placement import placed


class Observed(NamedTuple):
    """``seen`` runs over the batch of ``shown``, and is false where a mask hides a whole event."""

    seen: Tensor
    shown: Tensor
    """The given values, with NaN for each masked placeholder."""

    def vector(self) -> Tensor:
        values = self.shown.flatten().cpu().double()
        return values[~values.isnan()]


def observations(data: Data, names: Sequence[str]) -> dict[str, Observed]:
    start = Broadcasting(lambda s: data.survey.init(s) if kind_of(s) == "continuous" else None)
    with poutine.block(), full_plates():
        trace = poutine.trace(placed(start(data.model))).get_trace(*data.call[0], **data.call[1])
    return {name: _observed(trace.nodes[name]) for name in names}


def _observed(site: Any) -> Observed:
    fn, value = site["fn"], torch.as_tensor(site["value"]).detach()
    split = max(0, value.dim() - len(fn.event_shape))
    batch = torch.broadcast_shapes(fn.batch_shape, value.shape[:split])
    if (mask := Mask.of(site)) is None:
        is_on = site["mask"] is not False
        return Observed(value.new_full(batch, is_on, dtype=torch.bool), value)
    kept = mask.kept.reshape(mask.kept.shape + (1,) * len(mask.base.event_shape))
    kept, value = torch.broadcast_tensors(kept.to(value.device), value)
    seen = kept.reshape(*kept.shape[: kept.dim() - len(fn.event_shape)], -1).any(-1)
    shown = value if kept.all() else torch.where(kept, value, torch.nan)
    return Observed(seen.expand(torch.broadcast_shapes(seen.shape, batch)), shown)
