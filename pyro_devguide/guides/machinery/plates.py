"""Recreates a model's plates inside its guide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.trace_messenger import TraceMessenger

from pyro_devguide import _pyro
from pyro_devguide.model.layout import Layout, Site
from pyro_devguide.model.rows import Rows
from pyro_devguide.model.survey import Plate

_NO_PLATES = nullcontext()


def by_name(created: Any) -> dict[str, Any]:
    """Check and index what ``create_plates`` returned."""
    is_one = isinstance(created, pyro.plate) or not isinstance(created, Iterable)
    plates: list[Any] = [created] if is_one else list(created)
    if not all(isinstance(plate, pyro.plate) for plate in plates):
        raise TypeError(f"create_plates must return one or more pyro.plate, but gave {created!r}")
    for plate in plates:
        plate.may_reorder = True
    return {plate.name: plate for plate in plates}


def recreate(plates: Iterable[Plate], rows: Mapping[str, Rows], layout: Layout) -> Any:
    """Build plates that take the model's ``rows``, or without those, as many as at first."""
    keep_draws = any(plate.explicit for plate in layout.plates.values())
    created: dict[str, Any] = {}
    for plate in sorted(plates, key=lambda plate: plate.name):
        if plate.size is None:
            created[plate.name] = pyro.plate(plate.name, dim=plate.dim)
            continue
        options: dict[str, Any] = {"subsample_size": plate.subsample_size, "device": plate.device}
        if (taken := rows.get(plate.name)) is not None and taken.size == plate.size:
            options = {"subsample_size": len(taken.indices), "device": taken.device}
            if taken.explicit or keep_draws:
                options["subsample"] = taken.indices
        created[plate.name] = pyro.plate(plate.name, plate.size, dim=plate.dim, **options)
        created[plate.name].may_reorder = taken is not None and taken.explicit
    return created


def check_sizes(plates: Iterable[Plate], rows: Mapping[str, Rows]) -> None:
    """Refuse to score a model whose plate no longer has the rows that the parameters stand for."""
    for plate in plates:
        size = rows[plate.name].size if plate.name in rows else plate.size
        # Without gradients it may be a forecast, which replays the fitted rows as a prefix.
        is_training = size != plate.size and torch.is_grad_enabled() and is_traced()
        if is_training and poutine.get_mask() is not False:
            raise ValueError(
                f"Plate {plate.name!r} had {plate.size} rows when the guide made parameters for "
                f"its latent sites, and now has {size}. For minibatches, give the plate the full "
                "size and subsample=indices; for other data, make a new guide."
            )


def is_traced() -> bool:
    """Whether sample sites are being recorded, as they are for replay against the model."""
    return any(isinstance(h, TraceMessenger) and not h.param_only for h in _pyro.HANDLERS)


def visited_sites(layout: Layout, plates: Mapping[str, Any]) -> dict[str, Site]:
    """The sites that the model reaches, given the turns that its sequential plates take."""
    turns = {
        name: set(torch.as_tensor(plates[name].indices).tolist())
        for name, plate in layout.plates.items()
        if plate.dim is None
    }
    if not turns:
        return layout.sites
    return {n: s for n, s in layout.sites.items() if all(i in turns[p] for p, i in s.turns)}


def within(site: Site, plates: Mapping[str, Any]) -> Any:
    """A context in which a sample statement has the site's plates and their scale."""
    return _entered(site, plates) if site.plates or site.turns else _NO_PLATES


@contextmanager
def _entered(site: Site, plates: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for plate in site.plates:
            stack.enter_context(plates[plate.name])
        for name, _ in site.turns:
            stack.enter_context(
                poutine.scale(scale=plates[name].size / plates[name].subsample_size)
            )
        yield
