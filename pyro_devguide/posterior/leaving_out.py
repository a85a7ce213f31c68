"""A handler that hides some rows of a model's likelihood."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide.model.terms import Entries

WHOLE = "with_every_row"
"""The key under which a site keeps the ``fn`` and ``mask`` that it had."""


class Without(Messenger):
    """Masks the entries that are ``hidden``, by site, over the shape of its `Entries`.

    Args:
        fills: Whether to replace NaN among their values, which would spoil a gradient.
    """

    def __init__(self, hidden: Mapping[str, Tensor], fills: bool = False) -> None:
        super().__init__()
        self.fills = fills
        self.kept = {name: ~mask for name, mask in hidden.items()}

    def _pyro_sample(self, msg: Any) -> None:
        if (kept := self.kept.get(msg["name"])) is None or msg["value"] is None:
            return
        entries = Entries.of(msg)
        kept = pyro.subsample(kept, event_dim=entries.summed)
        if entries.mask is False or entries.shape[len(entries.shape) - kept.dim() :] != kept.shape:
            return  # A trial on a batch, whose rows are not known.
        msg[WHOLE] = {"fn": msg["fn"], "mask": msg["mask"]}
        if self.fills and (value := entries.value).is_floating_point():
            msg["value"] = value.where(~value.isnan(), value.nanmedian())
        if entries.summed:
            base = entries.base.expand(entries.shape).mask(kept & entries.mask)
            msg["fn"] = base.to_event(entries.summed)
        else:
            msg["mask"] = kept if msg["mask"] is None else kept & msg["mask"]
