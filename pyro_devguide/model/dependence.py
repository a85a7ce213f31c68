"""Find out what the bounds of each support are computed from.

``Uniform(0., 10.)`` has the same support in every call, so its guide need not ask the model again.
``Uniform(0., a)`` does not. One dry run tells them apart by labelling every tensor on the way.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyro_devguide.model.dry_run import Done, PlacedCall, StandIn
from pyro_devguide.model.layout import DATA, LATENTS, Layout
from pyro_devguide.placement.place import tensors_in
from pyro_devguide.rng import private_rng

Sources = frozenset[str]
_FROM_DATA = frozenset({DATA})
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__bool__"}
_SHAPE_ONLY = {  # Of their first argument.
    *("new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like")
}
_LIKE_THE_LAST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class _Labeller(TorchFunctionMode):
    """Labels each result with the union of its inputs' labels. Unknown tensors are data."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: Any = WeakIdKeyDictionary()
        self.in_python: Sources = frozenset()

    def label(self, *holders: Any) -> Sources:
        labels = (self.labels.get(tensor, _FROM_DATA) for tensor in tensors_in(holders))
        return frozenset().union(*labels)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        used = args[name in _SHAPE_ONLY :] if name not in _LIKE_THE_LAST else args[:1]
        label = self.label(used, [*(kwargs or {}).values()])
        if name in _READS:  # Any later number may have been computed from this value.
            self.in_python |= {DATA if source == DATA else LATENTS for source in label}
        inputs = set(map(id, tensors_in(args)))
        for tensor in tensors_in(result):
            if id(tensor) not in inputs:
                self.labels[tensor] = label
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            for tensor in tensors_in(args[:1]):
                for changed in tensors_in([tensor, tensor._base]):
                    self.labels[changed] = label | self.label(changed)
        return result


class _BoundsReader(StandIn):
    """A dry run that notes what each wanted support was computed from."""

    def __init__(self, layout: Layout, wanted: Collection[str], labeller: _Labeller) -> None:
        super().__init__(layout)
        self.wanted, self.labeller = wanted, labeller
        self.found: dict[str, Sources] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        name, value = msg["name"], msg["value"]
        if msg["is_observed"] or not isinstance(value, torch.Tensor):
            return
        if name in self.wanted:
            self.found[name] = self.labeller.label(msg["fn"].support) | self.labeller.in_python
            if len(self.found) == len(self.wanted):
                raise Done
        if not site_is_subsample(msg):
            msg["value"] = value.clone()
            source = LATENTS if name in self.layout.sites else name
            self.labeller.labels[msg["value"]] = frozenset({source})
        elif len(value) < msg["fn"].size:
            self.labeller.labels[value] = _FROM_DATA

    def _pyro_post_param(self, msg: Any) -> None:
        self.labeller.labels[msg["value"]] = _FROM_DATA


def sources_of_bounds(
    call: PlacedCall, layout: Layout, wanted: Collection[str]
) -> dict[str, Sources]:
    """For each wanted site, what its support follows: nothing, data, or latent sites."""
    labeller = _Labeller()
    reader = _BoundsReader(layout, wanted, labeller)
    with private_rng(call.ambient.place.device), call.ambient.defaults(), labeller:
        call.dry_run(reader)
    return reader.found
