"""A compiled density's value and gradient, with next to nothing around the call to C."""

from __future__ import annotations

import math
import threading

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.transforms import Map, is_watched

_data_ptr = Tensor.data_ptr


class Direct:
    """A call of native code that takes no lock: each thread has a workspace of its own.

    ``slopes`` is a `Map` of a `Grad`, which ``can_be_called``.
    """

    def __init__(self, slopes: Map) -> None:
        self.slopes, inputs = slopes, slopes.function.inputs
        self._point, self._watched = inputs.tensors[0], inputs.watched
        self._is_copied = bool(inputs.pools) or len(inputs.fetches) > 1
        self._threads = threading.local()

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor] | None:
        """None for anything but points that are ready for use."""
        like = self._point
        is_ready = (
            type(z) is Tensor and z.dtype is like.dtype and z.is_cpu and z.shape[-1:] == like.shape
        )
        if not (is_ready and z.dim() <= 2 and len(z) and not is_watched()):
            return None
        if z.dim() == 2:
            both = self.slopes(z)[0][0]
            possible = both[:, :1] > -math.inf  # An operator may have refused a row.
            return both[:, 0].where(possible[:, 0], -math.inf), both[:, 1:].where(possible, 0).to(
                z.dtype
            )
        workspace, point = self.slopes.workspace()
        own, addresses = vars(self._threads), list(map(_data_ptr, self._watched))
        if self._is_copied or own.get("addresses") != addresses or workspace.executable.threaded:
            workspace.bind([point, *self.slopes.other_inputs()])
            own.update(addresses=addresses, point=point.numpy(), both=workspace.outputs[0].numpy())
        own["point"][:] = z.numpy(force=True)
        try:
            workspace.run()
        except (RuntimeError, IndexError):  # The ordinary way tells a bad value from a fault.
            return None
        both = own["both"]
        return torch.from_numpy(np.array(both[0])), torch.from_numpy(
            both[1:].astype(own["point"].dtype)
        )
