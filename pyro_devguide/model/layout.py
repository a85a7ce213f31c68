"""What a guide knows of its model: each latent site's shape, support, plates and place.

Shapes cover the whole of every plate, however few rows the model takes at a time. These records
are frozen: whoever changes one replaces it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pyro.distributions.util import sum_rightmost
from torch.distributions import Transform, constraints

from pyro_devguide.model.supports import core, round_into
from pyro_devguide.model.survey import Plate
from pyro_devguide.placement.place import Place, map_tensors

DATA = "<data>"
LATENTS = "<latents>"


class Placement(NamedTuple):
    """Where a site's values are, and what decided its device and its dtype."""

    device: torch.device
    dtype: torch.dtype
    device_source: str
    dtype_source: str


@dataclass(frozen=True, eq=False)
class Site:
    """One latent sample site."""

    name: str
    key: str
    """The attribute path of its parameters: the name itself, unless that cannot be one."""
    auxiliary: str
    """A free name for the site's unconstrained twin."""
    place: Place
    plates: tuple[Plate, ...]
    turns: tuple[tuple[str, int], ...]
    """For each subsampled sequential plate around the site, its name and the site's row."""
    event_dim: int
    support: Any
    transform: Transform | None
    """From unconstrained space onto ``support``; ``None`` if there is no such map."""
    initial: torch.Tensor
    """The unconstrained starting value in ``place.working``; constrained without a transform."""
    unconstrained_event_dim: int
    first_value: torch.Tensor
    """What the model was given in the first call, for that call's rows."""
    bounded: bool
    """Whether the support was built from values, which another call could change."""
    depends_on: frozenset[str] = frozenset()
    """What those values follow: ``DATA``, the guide's ``LATENTS``, and names of other sites."""

    @property
    def is_random(self) -> bool:
        """Whether the support changes from draw to draw."""
        return bool(self.depends_on - {DATA})

    def constrain(self, unconstrained: torch.Tensor) -> torch.Tensor:
        """Map onto the support, in the site's own dtype."""
        return round_into(self._mapped(unconstrained), self.support, self.place)

    def constrain_with_density(
        self, unconstrained: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Also return ``-log |det J|`` for each batch element, or ``None`` where it is zero."""
        value, log_density = self._mapped(unconstrained), None
        if self.transform is not None and core(self.support) is not constraints.real:
            log_det = self.transform.log_abs_det_jacobian(unconstrained, value)
            log_density = -sum_rightmost(log_det, log_det.dim() - value.dim() + self.event_dim)
        return round_into(value, self.support, self.place), log_density

    def _mapped(self, unconstrained: torch.Tensor) -> torch.Tensor:
        return unconstrained if self.transform is None else self.transform(unconstrained)

    def declared(self, event_dim: int) -> int | None:
        """The ``event_dim`` for a parameter. Pyro rejects any within a plate that has no size."""
        return None if any(plate.size is None for plate in self.plates) else event_dim

    def take_rows(
        self,
        tensor: torch.Tensor,
        plates: Mapping[str, Any],
        event_dim: int,
        is_param: bool = False,
    ) -> torch.Tensor:
        """Select from a tensor over whole plates the rows that ``plates`` have drawn.

        A parameter that was read within the plates has had this done already, except by a plate
        whose indices are not fewer than its rows: Pyro takes those to be in order.
        """
        done = is_param and self.declared(event_dim) is not None
        for plate in self.plates:
            drawn = plates[plate.name]
            if drawn.subsample_size < drawn.size:
                selects = not done
            else:
                selects = getattr(drawn, "may_reorder", False) and not plate.selects_data
            if selects and plate.dim is not None:
                indices = torch.as_tensor(drawn.indices, device=tensor.device)
                tensor = tensor.index_select(plate.dim - event_dim, indices)
        return tensor


@dataclass(frozen=True, eq=False)
class Layout:
    """A model's latent sites in order, and their packing into one unconstrained vector."""

    sites: dict[str, Site]
    plates: dict[str, Plate]
    enumerated: tuple[str, ...]
    """Sites left out because the model sums over them."""
    signature: tuple[Any, ...]
    """The shapes and numbers among the first call's arguments."""
    arguments: tuple[Any, Any] | None = None
    """The first call's arguments, kept only where a support cannot be known without them."""
    draws_own_rows: bool = False
    """Whether the model picks a plate's rows with random numbers of its own."""

    @property
    def size(self) -> int:
        """The length of the unconstrained vector."""
        return sum(site.initial.numel() for site in self.sites.values())

    @property
    def place(self) -> Place:
        """Where that vector goes: with the widest dtype, on a device that is known to have it."""
        places = dict.fromkeys(site.place.working for site in self.sites.values())
        return max(places, key=lambda p: (p.dtype.itemsize, p.device.type != "cpu"))

    def flatten(self, unconstrained: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Pack one unconstrained value for each site into a vector."""
        place = self.place
        return torch.cat([place.move(unconstrained[name].reshape(-1)) for name in self.sites])

    def split(self, latent: torch.Tensor, among_plates: bool = False) -> dict[str, torch.Tensor]:
        """Unpack ``(*batch, size)`` into ``(*batch, *site shape)`` for each site, in its place.

        With ``among_plates``, ``batch`` comes from outer plates, and so ends in a 1 for each of
        the model's own plate dimensions; a site's batch dimensions then take their position.
        A batch that does not end so, such as a chain's draws, stays whole.
        """
        batch = tuple(latent.shape[:-1])
        # One split, because a slice for each site would cost the whole vector in backward.
        pieces = latent.split([site.initial.numel() for site in self.sites.values()], -1)
        values = {}
        for site, piece in zip(self.sites.values(), pieces, strict=True):
            shape, leading = site.initial.shape, batch
            if among_plates and batch:
                taken = len(shape) - site.unconstrained_event_dim
                split = max(0, len(batch) - taken)
                leading = batch[:split] if set(batch[split:]) <= {1} else batch
            values[site.name] = site.place.working.move(piece.reshape((*leading, *shape)))
        return values

    def moved(
        self,
        change: Callable[[torch.Tensor], torch.Tensor],
        place_of: Callable[[Place], Place],
    ) -> Layout:
        """This layout with its tensors changed by ``change`` and its places by ``place_of``."""
        plates = {
            name: plate
            if plate.device is None
            else dataclasses.replace(plate, device=place_of(Place(plate.device, torch.long)).device)
            for name, plate in self.plates.items()
        }
        sites = {}
        for name, site in self.sites.items():
            place = place_of(site.place)
            sites[name] = dataclasses.replace(
                site,
                place=place,
                plates=tuple(plates[plate.name] for plate in site.plates),
                support=map_tensors(change, site.support),
                transform=map_tensors(change, site.transform),
                initial=change(site.initial),
                first_value=place.move(site.first_value),
            )
        arguments = map_tensors(
            lambda tensor: place_of(Place.of(tensor)).move(tensor), self.arguments
        )
        return dataclasses.replace(self, sites=sites, plates=plates, arguments=arguments)
