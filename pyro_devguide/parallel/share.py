"""One rank's rows of a plate, and how to run a model or guide on those alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Call, Key, Program, map_arguments
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.parallel.draws import OWN, SHARED, RankGenerators
from pyro_devguide.parallel.team import Team
from pyro_devguide.placement.place import map_tensors


@dataclass(frozen=True)
class Share:
    """Of the ``batch`` rows that a step takes from a plate of ``size``, those from ``start``."""

    plate: str
    size: int
    batch: int
    start: int
    count: int
    weight: float

    @classmethod
    def of(cls, plate: str, size: int, batch: int, team: Team) -> Share:
        start, stop = (batch * rank // team.size for rank in (team.rank, team.rank + 1))
        # With fewer rows than ranks some have none. A model needs a row, so they borrow one.
        return cls(plate, size, batch, start, max(stop - start, 1), (stop - start) / batch)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.count)

    def cut(self, call: Call, keys: Collection[Key] | None) -> Call:
        """The arguments with only these rows of each tensor that has one entry a row."""

        def rows(key: Key, item: Any) -> Any:
            return map_tensors(self._rows_of, item) if keys is None or key in keys else item

        return map_arguments(rows, call)

    def run(self, program: Program, call: Call, draws: RankGenerators) -> Any:
        with full_plates([self.plate]), draws.using(OWN), _Narrow(self, draws):
            return program(*call[0], **call[1])

    def run_masked(self, program: Program, call: Call, draws: RankGenerators, mask: Tensor) -> Any:
        """Run on all the rows and score only these. It suits any program, but saves no time."""
        with draws.using(OWN), _Mask(self, draws, mask):
            return program(*call[0], **call[1])

    def _rows_of(self, tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != self.batch:
            return tensor
        if tensor.layout is torch.strided:
            return tensor[self.rows]
        return tensor.to_sparse_coo().narrow_copy(0, self.start, self.count)


def rows_taken(site: Mapping[str, Any], plate: str) -> slice:
    """For a handler with something for each row of a batch: those that a site has on this rank."""
    share = site.get("share")
    return share.rows if share is not None and share.plate == plate else slice(None)


class _Mask(Messenger):
    """Scores only a share's rows, as a minibatch, and gives each site its stream of noise."""

    def __init__(self, share: Share, draws: RankGenerators, mask: Tensor) -> None:
        super().__init__()
        self.share, self.draws, self.mask = share, draws, mask

    def _pyro_sample(self, msg: Any) -> None:
        frame = next((f for f in msg["cond_indep_stack"] if f.name == self.share.plate), None)
        if frame is None or site_is_subsample(msg):
            self.draws.switch(SHARED)
        elif msg["mask"] is not False:
            mask = self.mask.view(-1, *[1] * (-frame.dim - 1))
            msg["mask"] = mask if msg["mask"] is None else mask & msg["mask"]
            msg["scale"] = msg["scale"] * self.share.batch / self.share.count

    def _pyro_post_sample(self, msg: Any) -> None:
        self.draws.switch(OWN)


class _Narrow(Messenger):
    """Makes a plate take only a share of its batch, and gives each site its stream of noise.

    Handlers outside this one see the whole batch's indices, so they can choose or replay them.
    """

    def __init__(self, share: Share, draws: RankGenerators) -> None:
        super().__init__()
        self.share, self.draws = share, draws

    def _pyro_sample(self, msg: Any) -> None:
        share, is_local = self.share, False
        if site_is_subsample(msg):
            if msg["name"] == share.plate and msg["value"] is None:
                self._choose_rows(msg)
        else:
            frames = list(msg["cond_indep_stack"])
            for position, frame in enumerate(frames):
                if frame.name == share.plate:
                    is_local, msg["share"] = True, share
                    # A plate that took its size from cut arguments must stand for all the rows.
                    if (size := frame.full_size or frame.size) != share.size:
                        msg["scale"] = msg["scale"] * share.size / size
                        frames[position] = frame._replace(full_size=share.size)
            msg["cond_indep_stack"] = tuple(frames)
        if msg["value"] is None and not is_local:
            self.draws.switch(SHARED)

    def _pyro_post_sample(self, msg: Any) -> None:
        share = self.share
        self.draws.switch(OWN)
        if msg["name"] != share.plate or not site_is_subsample(msg):
            return
        if msg["fn"].size == share.count:  # Its indices are into the cut arguments.
            msg["value"] = torch.arange(share.count, device=msg["fn"].device)
        elif len(msg["value"]) == share.batch:
            msg["value"] = msg["value"][share.rows]
        elif len(msg["value"]) != share.count:
            raise ValueError(
                f"Plate {share.plate!r} had {share.batch} rows and now has {len(msg['value'])}, "
                "with arguments of the same shapes. To shard it, take its size from the arguments."
            )

    def _pyro_post_param(self, msg: Any) -> None:
        """A plate that took its size from cut arguments cannot select a parameter's rows."""
        share, value, event_dim = self.share, msg["value"], msg["kwargs"].get("event_dim")
        for frame in msg["cond_indep_stack"] if event_dim is not None else ():
            if frame.name == share.plate and frame.full_size != share.size:
                dim = frame.dim - event_dim
                if value.dim() >= -dim and value.size(dim) == share.size:
                    msg["value"] = value.narrow(dim, share.start, share.count)
                    vars(msg["value"]).update(vars(value))  # Pyro's links to the stored tensor.

    _pyro_post_subsample = _pyro_post_param

    def _choose_rows(self, msg: Any) -> None:
        share, plate = self.share, msg["fn"]
        if plate.size == share.count or plate.size == share.batch == share.size:
            msg["value"] = torch.arange(share.start, share.rows.stop, device=plate.device)
        elif plate.size == share.size:
            plate.subsample_size = share.batch
