"""Compiled variational inference for Pyro, on any device and dtype."""

import importlib
import importlib.util
from typing import Any

__version__ = "0.1.0"

_PARTS = ("placement", "ops", "guides", "elbo", "svi", "fitting")


def __getattr__(name: str) -> Any:
    for part in () if name in _PARTS or name.startswith("_") else _PARTS:
        if importlib.util.find_spec(f"{__name__}.{part}"):
            module = importlib.import_module(f"{__name__}.{part}")
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
