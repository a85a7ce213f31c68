"""Maps site names to valid attribute names for a guide's parameters."""

from __future__ import annotations

from collections.abc import Container
from functools import cache
from typing import Any
from urllib.parse import quote

import torch
from pyro.nn import PyroModule

from pyro_devguide import _pyro

_SUFFIX = "_unconstrained"


class Parameters(PyroModule):
    """A bag of per-site parameters, such as ``guide.locs``."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, unshared(self, name, value))


def unshared(module: PyroModule, name: str, value: Any) -> Any:
    """Copy a tensor assigned to a ``PyroParam``, which would otherwise be trained in place."""
    if type(value) is torch.Tensor and name in _pyro.declared_params(module):
        return value.detach().clone()
    return value


class Keys:
    """Maps site names to attribute paths: Pyro's own where that works, else an escaped name."""

    def __init__(self, reserved: Container[str] = (), suffix: str = "") -> None:
        self._reserved, self._suffix = reserved, suffix
        self._keys: dict[str, str] = {}
        self._leaves: set[str] = set()
        self._branches: set[str] = set()

    def __getitem__(self, name: str) -> str:
        if name not in self._keys:
            key = name + self._suffix
            while not self._is_free(key):
                key = f"[{quote(key).replace('.', '%2E')}]"
            self._keys[name] = key
            self._leaves |= {key, key + _SUFFIX}
            self._branches.update(_prefixes(key))
        return self._keys[name]

    def _is_free(self, key: str) -> bool:
        parts = key.split(".")
        if parts[0] in self._reserved or not _attributes().isdisjoint(parts):
            return False
        if any(path in self._leaves or path in self._branches for path in (key, key + _SUFFIX)):
            return False
        return self._leaves.isdisjoint(_prefixes(key))


def _prefixes(key: str) -> list[str]:
    return [key[:end] for end, character in enumerate(key) if character == "."]


@cache
def _attributes() -> frozenset[str]:
    return frozenset(["", *dir(Parameters())])


def assign(root: PyroModule, key: str, value: Any) -> None:
    """Set a dotted attribute, creating the modules on the way."""
    *path, leaf = key.split(".")
    for part in path:
        if part not in root._modules:
            setattr(root, part, Parameters())
        root = getattr(root, part)
    setattr(root, leaf, value)
