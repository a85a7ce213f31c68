"""The operator by which one graph calls a compiled function, whose code is then built once."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

NAMESPACE = "pyro_devguide"
CALLEES: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The `Map`s that can be called, by their keys."""

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("call(Tensor points, int key) -> Tensor")
CALL = getattr(torch.ops, NAMESPACE).call.default
"""The first output of a callee at each row of ``points``."""


def _call(points: Tensor, key: int) -> Tensor:
    return CALLEES[key](points)[0][0]


_library.impl("call", _call, "CPU")
