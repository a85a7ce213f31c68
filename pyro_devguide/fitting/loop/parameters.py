"""The tensors that a fit trains."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor

from pyro_devguide import _pyro


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Copy tensors into one vector, on the first one's device and in at least float32."""
    if not tensors:
        return torch.zeros(0, device="cpu")
    dtype = functools.reduce(torch.promote_types, {t.dtype for t in tensors}, torch.float32)
    return torch.cat([t.detach().reshape(-1).to(tensors[0].device, dtype) for t in tensors])


@torch.no_grad()
def assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    """Undo ``flatten``, in place."""
    for tensor, part in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def stored(names: Iterable[str]) -> dict[str, Tensor]:
    """The unconstrained tensors behind some names in the param store, less any that are frozen."""
    tensors = dict(pyro.get_param_store().named_parameters())
    return {
        name: tensors[name] for name in names if name in tensors and tensors[name].requires_grad
    }


def forget(prefix: str) -> None:
    """Remove from the param store the names that begin with ``prefix``."""
    store = pyro.get_param_store()
    for name in [name for name in store if name.startswith(prefix)]:
        del store[name]


def fresh(guide: Any) -> Any:
    """Keep a new guide from starting at what an earlier fit left in the param store."""
    if isinstance(guide, PyroModule) and (prefix := _pyro.prefix_of(guide)):
        forget(prefix)
    return guide
