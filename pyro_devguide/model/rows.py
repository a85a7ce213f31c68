"""Learn from a dry run the rows that a model's plates will take."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from pyro.poutine.util import site_is_subsample

from pyro_devguide.model.dry_run import Done, PlacedCall, StandIn
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.layout import Layout
from pyro_devguide.placement.choice import FAULTS
from pyro_devguide.placement.place import map_tensors
from pyro_devguide.rng import private_host_rng, private_rng


class Rows(NamedTuple):
    """How the model is about to subsample one plate."""

    size: int
    indices: Any
    explicit: bool
    device: Any


class _RowReader(StandIn):
    """A dry run that notes how each plate subsamples."""

    def __init__(self, layout: Layout, wanted: Collection[str] | None, seed: int | None) -> None:
        super().__init__(layout)
        self.wanted, self.seed = wanted, seed
        self.rows: dict[str, Rows] = {}
        # One plate's indices may be computed from another's, which must then be real.
        self.draws = any(plate.explicit for plate in layout.plates.values())

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            return super()._pyro_sample(msg)
        name, plate, explicit = msg["name"], msg["fn"], msg["value"] is not None
        if not explicit and not self.draws:
            count = min(plate.size, plate.subsample_size or plate.size)
            msg["value"] = torch.arange(count, device=plate.device)
        elif not explicit:
            # In the real run this plate is replayed, and takes nothing from the model's stream.
            seed = None if self.seed is None else self.seed + 1 + len(self.rows)
            device = torch.device(plate.device)
            with nullcontext() if seed is None else private_rng(device, seed=seed):
                msg["value"] = plate.sample()
        if self.wanted is None or name in self.wanted:
            self.rows[name] = Rows(plate.size, msg["value"], explicit, plate.device)
            if self.wanted is not None and len(self.rows) == len(self.wanted):
                raise Done


def read_rows(
    call: PlacedCall, layout: Layout, wanted: Collection[str] | None, seed: int | None = None
) -> dict[str, Rows]:
    """Learn how the model subsamples the ``wanted`` plates, or all of them.

    With a ``seed``, the model's own random numbers are those it will draw after that seed is set.
    """
    reader = _RowReader(layout, wanted, seed)
    if seed is None:
        call.dry_run(reader)
    else:
        with private_rng(call.ambient.place.device, seed=seed), private_host_rng():
            call.dry_run(reader)
    return reader.rows


def draws_own_rows(call: PlacedCall, layout: Layout, wanted: Collection[str]) -> bool:
    """Whether the indices that the model gives its plates come from its own random numbers."""

    def rows(seed: int | None) -> dict[str, list[int]]:
        found = read_rows(call, layout, wanted, seed).items()
        return {name: torch.as_tensor(r.indices).tolist() for name, r in found if r.explicit}

    first = rows(None)
    # A small batch repeats by chance, so one comparison is not enough.
    if all(rows(None) == first for _ in range(8)):
        return False
    first = rows(0)
    if all(rows(0) == first for _ in range(8)):
        return True
    raise ValueError(
        f"The model picks new rows for plate {', '.join(map(repr, first))} each time it runs, from "
        "an iterator or a generator of its own, so a guide cannot know which rows come next. "
        "Pass the indices to the model as an argument, or use subsample_size=."
    )


def with_all_rows(call: PlacedCall, layout: Layout, names: Collection[str] | None) -> PlacedCall:
    """Adapt a call so that, under `full_plates`, the named plates take every row."""
    if layout.draws_own_rows:
        names = None
    try:
        with full_plates():
            partial = _partial_plates(call, layout, names)
            if partial:
                whole = {
                    id(rows.indices): torch.arange(rows.size, device=rows.indices.device)
                    for rows in partial.values()
                    if isinstance(rows.indices, torch.Tensor)
                }
                args, kwargs = map_tensors(lambda t: whole.get(id(t), t), (call.args, call.kwargs))
                call = call._replace(args=args, kwargs=kwargs)
                with private_rng(call.ambient.place.device):
                    call.dry_run(_BatchDetector(layout, partial))
                partial = _partial_plates(call, layout, names)
    except FAULTS as error:
        raise ValueError(
            "This needs every row of the model's plates, but the model fails on all rows with "
            "these arguments. Pass the full data, not a batch."
        ) from error
    if partial:
        raise ValueError(
            f"This needs every row of plate {', '.join(map(repr, partial))}, but the model takes "
            "only some. Pass arguments with which it takes them all, in order."
        )
    return call


class _BatchDetector(StandIn):
    """Fails if an observation has fewer rows than its plate."""

    def __init__(self, layout: Layout, plates: Collection[str]) -> None:
        super().__init__(layout)
        self.plates = plates

    def _pyro_post_sample(self, msg: Any) -> None:
        if not msg["is_observed"] or msg["infer"].get("_deterministic"):
            return
        for frame in msg["cond_indep_stack"]:
            dim = frame.name in self.plates and frame.dim and frame.dim - msg["fn"].event_dim
            if dim and msg["value"].dim() >= -dim and msg["value"].size(dim) != frame.size:
                raise ValueError(f"Site {msg['name']!r} observes a part of plate {frame.name!r}")


def _partial_plates(
    call: PlacedCall, layout: Layout, names: Collection[str] | None
) -> dict[str, Rows]:
    with private_rng(call.ambient.place.device):
        found = read_rows(call, layout, None)
    return {
        name: rows
        for name, rows in found.items()
        if rows.explicit and (names is None or name in names)
        if torch.as_tensor(rows.indices).tolist() != list(range(rows.size))
    }
