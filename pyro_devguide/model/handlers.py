"""Effect handlers that fix or collect the values of sites, or switch subsampling off."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide import _pyro

Values = dict[str, Tensor]


def full_plates(names: Container[str] | None = None) -> AbstractContextManager:
    """Within this block the named plates, or all of them, ignore their ``subsample_size``."""
    return _pyro.plates_resized(lambda name, size: None if names is None or name in names else size)


class Hold(Messenger):
    """Gives latent sites fixed values."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]
            # Enumeration passes over a site that is done, even one with an enumerated parent.
            msg["done"] = site_is_subsample(msg) or "enumerate" in msg["infer"]


class Collect(Messenger):
    """Keeps the first value that each site takes."""

    def __init__(self, observed: bool = False) -> None:
        super().__init__()
        self.values: Values = {}
        self.observed = observed

    def _pyro_post_sample(self, msg: Any) -> None:
        if self.observed or not msg["is_observed"]:
            self.values.setdefault(msg["name"], msg["value"])
