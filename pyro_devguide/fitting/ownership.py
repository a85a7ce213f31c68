"""Keeps one fit's parameters from another's, though Pyro has one store for them all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyro_devguide import _pyro

_FITTED: Any = WeakIdKeyDictionary()  # The tensors that earlier fits trained.


@contextmanager
def earlier_modules_set_aside() -> Iterator[None]:
    """Or a second network under the same name would find the first one's weights in the store."""
    stored = _pyro.stored_tensors().items()
    names = [n for n, t in stored if isinstance(t, torch.nn.Parameter) and t in _FITTED]
    aside = {name: _pyro.pop_param(name) for name in names}
    try:
        yield
    finally:
        for name in aside.keys() - _pyro.stored_tensors().keys():
            _pyro.put_param(name, *aside[name])


class Snapshot:
    """The param store, and the values of a fit's ``tensors``, as they are now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._store = pyro.get_param_store().get_state()
        self._values = [(each, each.detach().clone()) for each in dict.fromkeys(tensors)]
        _FITTED.update((tensor, True) for tensor, _ in self._values)

    def __getstate__(self) -> dict[str, Any]:
        for tensor in (*self._store["params"].values(), *(each for each, _ in self._values)):
            vars(tensor).pop("unconstrained", None)  # A weak reference, which Pyro sets again.
        return vars(self)

    @contextmanager
    def store(self) -> Iterator[None]:
        """Within this block the store has the same tensors as it had."""
        with (
            pyro.get_param_store().scope(self._store.copy()),
            pyro.settings.context(module_local_params=False),
        ):
            yield

    @contextmanager
    def values(self) -> Iterator[None]:
        """And they have their values, even if a later fit has trained the same network or guide."""
        with self.store(), ExitStack() as undo:
            for tensor, value in self._values:
                if tensor.shape == value.shape and not tensor.equal(value.to(tensor)):
                    undo.callback(tensor.data.copy_, tensor.detach().clone())
                    tensor.data.copy_(value)
            yield
