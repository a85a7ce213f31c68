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
    """Hide earlier fits' weights from the store, where a network of that name would find them."""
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
    def values(self, to_train: bool = False) -> Iterator[None]:
        """Like `store`, and the tensors have their old values, even if trained again since.

        Whatever the block does ``to_train`` them is undone as well.
        """
        with self.store(), ExitStack() as undo:
            for tensor, value in self._values:
                if tensor.shape == value.shape and (to_train or not tensor.equal(value.to(tensor))):
                    undo.callback(_assign, tensor, tensor.detach().clone())
                    _assign(tensor, value)
            yield


def _assign(tensor: Tensor, value: Tensor) -> None:
    tensor.data.copy_(value)
