"""Normalising-flow guides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from pyro.infer import autoguide

from pyro_devguide.calls import Program
from pyro_devguide.guides.continuous import AutoContinuous
from pyro_devguide.guides.machinery.lifecycle import Device, DType
from pyro_devguide.guides.machinery.moving import move_attributes
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.place import Place


class AutoNormalizingFlow(autoguide.AutoNormalizingFlow, AutoContinuous):
    """A standard normal pushed through ``init_transform_fn(latent_dim)``.

    The transform is moved to the sites' place.

    The other arguments are those of `AutoGuide`.

    Args:
        init_transform_fn: Makes the flow, given the vector's length.

    Examples:
        >>> list(dg.AutoNormalizingFlow(model, dist.transforms.planar)(y))
        ['mean']
    """

    def __init__(
        self,
        model: Program,
        init_transform_fn: Callable[[int], Any],
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(model, init_transform_fn)
        self._configure(create_plates, device, dtype)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        place = self._layout.place
        if self.transform is None:
            # Constructors compute masks and read values back, which not every device can do.
            with Ambient(Place(torch.device("cpu"), place.dtype)).defaults():
                self.transform = self._init_transform_fn(self.latent_dim)
        for child in self.children():
            child.to(*place)
        move_attributes(self, place.move)
        self._prototype_tensor = torch.zeros((), device=place.device, dtype=place.dtype)

    # Pyro's flows list their first parameter a second time, as ``_prototype_tensor``. Doing the
    # same lets a ``state_dict`` pass between the two in either direction.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (first := next(self.parameters(), None)) is not None:
            destination[prefix + "_prototype_tensor"] = first if keep_vars else first.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self._owner is not None:
            state_dict.pop(prefix + "_prototype_tensor", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class AutoIAFNormal(autoguide.AutoIAFNormal, AutoNormalizingFlow):
    """An inverse autoregressive flow.

    The other arguments are those of `AutoContinuous`.

    Args:
        hidden_dim: The sizes of each autoregressive network's hidden layers.
        num_transforms: The number of networks.
        **init_transform_kwargs: For Pyro's ``affine_autoregressive``.

    Examples:
        >>> pair = lambda: pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        >>> dg.AutoIAFNormal(pair, num_transforms=2)()["z"].shape
        torch.Size([2])
    """

    def __init__(
        self,
        model: Program,
        hidden_dim: Any = None,
        init_loc_fn: Callable[..., Any] | None = None,
        num_transforms: int = 1,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
        **init_transform_kwargs: Any,
    ) -> None:
        hidden_dims = [hidden_dim] if isinstance(hidden_dim, int) else hidden_dim
        super().__init__(model, hidden_dims, init_loc_fn, num_transforms, **init_transform_kwargs)
        self._configure(create_plates, device, dtype)
