"""Values at which to run a model before anything is known of its posterior."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Program
from pyro_devguide.model.kinds import kind_of
from pyro_devguide.model.supports import bijection
from pyro_devguide.placement.place import tensors_in


class Broadcasting(InitMessenger):
    """Pyro's ``InitMessenger``, with a value for every row of a site's plates.

    ``poutine.reparam`` inside a plate asks for a start before the plate has broadcast the site.
    """

    def _process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and msg["value"] is None and not site_is_subsample(msg):
            inner = _pyro.HANDLERS[_pyro.HANDLERS.index(self) + 1 :]
            known = {frame.name for frame in msg["cond_indep_stack"]}
            for plate in (each for each in inner if isinstance(each, pyro.plate)):
                if plate.name not in known and plate.dim is not None and plate.subsample_size > 0:
                    rows = (plate.subsample_size, *[1] * (-plate.dim - 1))
                    msg["fn"] = msg["fn"].expand(
                        torch.broadcast_shapes(msg["fn"].batch_shape, rows)
                    )
        super()._process_message(msg)


class Starting(Messenger):
    """Gives latent sites the values of ``init``, unless that returns None.

    Unlike an ``InitMessenger`` it leaves alone a site that ``poutine.reparam`` replaces, which
    therefore follows from its auxiliary sites.
    """

    def __init__(self, init: Program) -> None:
        super().__init__()
        self.init = init

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.init(msg)


def init_to_origin(site: Any) -> Tensor:
    """Unconstrained zero. Unlike ``init_to_feasible`` it draws nothing, so a prior may be flat."""
    fn = site["fn"]
    transform = bijection(fn.support)
    floats = (tensor for tensor in tensors_in(fn) if tensor.is_floating_point())
    like = next(floats, torch.zeros(()))
    return transform(like.new_zeros(transform.inverse_shape(fn.batch_shape + fn.event_shape)))


def init_shifted(init: Program, shift: Callable[[Tensor], Tensor], pick: int) -> Program:
    """Like ``init`` with ``shift`` applied in unconstrained space. Finite sites take one value."""

    def shifted(site: Any) -> Tensor | None:
        fn = site["fn"]
        if kind_of(site) != "continuous":
            return fn.enumerate_support()[pick] if fn.has_enumerate_support else None
        transform = bijection(fn.support)
        return transform(shift(transform.inv(init(site))))

    return shifted


def init_unevenly(site: Any) -> Tensor | None:
    """Near the origin. Equal effects would hide the column that picks among them."""
    return init_shifted(init_to_origin, lambda x: x + 0.3 + 0.1 * torch.rand_like(x), -1)(site)


def init_off_centre(site: Any) -> Tensor | None:
    """The same for every row, and not zero, at which a coefficient would hide what it scales."""
    return init_shifted(init_to_origin, lambda x: x + 0.3, -1)(site)
