"""Runs the start of a model before its guide, to learn this step's rows and bounds.

A guide runs before its model, yet needs the rows that the model's plates will take and the bounds
that its supports will have. Each dry run is hidden from outer handlers, and stops as soon as it
has its answer.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from pyro.poutine.messenger import Messenger

from pyro_devguide.model.layout import Layout
from pyro_devguide.placement.ambient import Ambient


class Done(BaseException):
    """Ends a dry run early. A model's own ``except Exception`` lets it pass."""


class PlacedCall(NamedTuple):
    """A model, the place in which it runs, and its arguments."""

    model: Callable[..., Any]
    ambient: Ambient
    args: Any
    kwargs: Any

    def run(self, witness: Messenger) -> None:
        self.ambient.run(self.model, self.args, self.kwargs, witness)

    def dry_run(self, witness: Messenger) -> None:
        with suppress(Done), poutine.block(), pyro.validation_enabled(False):
            self.run(witness)


class StandIn(Messenger):
    """Stands in for a guide, giving latent sites their starting values."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def _pyro_sample(self, msg: Any) -> None:
        site = self.layout.sites.get(msg["name"])
        if site is None or msg["is_observed"]:
            return
        value, shape = site.first_value, msg["fn"].shape()
        for dim in range(-value.dim(), -site.event_dim):
            if value.size(dim) != shape[dim]:
                value = value.narrow(dim, 0, 1)
        msg["value"] = value.expand(shape)
