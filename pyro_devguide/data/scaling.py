"""Scales a minibatch's plate to the full number of rows."""

from __future__ import annotations

from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.model.survey import Survey


class Widen(Messenger):
    """Makes a plate over a batch stand for ``rows`` rows, of which the batch holds ``indices``."""

    def __init__(self, plate: str, rows: int, indices: Tensor | None = None) -> None:
        super().__init__()
        self.plate, self.rows, self.indices = plate, rows, indices

    def _process_message(self, msg: Any) -> None:
        if site_is_subsample(msg):  # Hide it behind the plate that drew the indices.
            msg["stop"] = self.indices is not None and msg["name"] == self.plate
            return
        frames = list(msg["cond_indep_stack"])
        for position, frame in enumerate(frames):
            if frame.name == self.plate:
                msg["scale"] = msg["scale"] * self.rows / (frame.full_size or frame.size)
                frames[position] = frame._replace(full_size=self.rows)
        msg["cond_indep_stack"] = tuple(frames)

    def _postprocess_message(self, msg: Any) -> None:
        """Select the batch's rows of a parameter, as a subsampled plate does."""
        event_dim = msg["kwargs"].get("event_dim")
        if msg["type"] not in ("param", "subsample") or event_dim is None or self.indices is None:
            return
        for frame in msg["cond_indep_stack"]:
            value, axis = msg["value"], (frame.dim or 0) - event_dim
            if frame.name == self.plate and value.dim() >= -axis and value.shape[axis] == self.rows:
                msg["value"] = value.index_select(axis, self.indices.to(value.device))


def row_plate(survey: Survey, name: str | None, size: int) -> str:
    """Check or find the plate that runs over the rows, from a run on ``size`` of them."""
    plates = survey.plates()
    if name is None:
        found = [p.name for p in survey.plates("observed", "factor").values() if p.size == size]
        if len(found) != 1:
            raise ValueError(
                "To scale a minibatch, fit must know which plate runs over the rows. Put the "
                "observations in pyro.plate('rows', len(y)) and pass plate='rows'. The model's "
                f"plates are {sorted(plates)}."
            )
        name = found[0]
    if name not in plates:
        raise ValueError(f"The model has no plate {name!r}; its plates are {sorted(plates)}.")
    if (plates[name].size, plates[name].full_size) != (size, size):
        raise ValueError(
            f"Given a batch of {size} rows, plate {name!r} has size {plates[name].full_size}. Take "
            f"its size from the data, as in pyro.plate({name!r}, len(y)), with no subsample_size."
        )
    return name
