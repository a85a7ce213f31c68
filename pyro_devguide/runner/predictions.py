"""A table of predictions, with a row for each row of a new table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pyro_devguide.fitting import FitResult
from pyro_devguide.posterior.spill import Spill
from pyro_devguide.posterior.tables import group_sites
from pyro_devguide.prediction.prediction import Prediction
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import RunError, note
from pyro_devguide.runner.new_rows import read_new_rows
from pyro_devguide.runner.queries import table_query
from pyro_devguide.runner.roles import Roles, roles
from pyro_devguide.runner.usercode import blamed_on

_LEVELS = (0.05, 0.5, 0.95)
_AT_ONCE = 2**26  # Drawn values.
_FEW = 2**22  # Values. Up to here, more draws than the config's cost nothing.
_MOST_DRAWS = 4000


def predict(
    experiment: Experiment, result: FitResult, path: Path, overrides: Sequence[str]
) -> pd.DataFrame:
    with blamed_on("the model"):
        parts = roles(experiment)
    new = read_new_rows(experiment, parts, path, overrides)
    kept, labels, columns = new.kept, new.labels, dict[str, np.ndarray]()
    with ExitStack() as files, blamed_on("predicting"):
        query, places = table_query(experiment, parts, result._fitted, new)
        prediction = files.enter_context(result._fitted.predicting(query, 1, None))
        draws: dict[str, tuple[Spill, torch.Size, list[str]]] = {}
        for batch in _batches(experiment, parts, prediction):
            for name, (values, classes) in batch.items():
                values = values if places is None else values[:, places.to(values.device)]
                if name not in draws:
                    draws[name] = files.enter_context(Spill()), values.shape[1:], classes
                draws[name][0].append(values.flatten(1))
        for name, (spill, shape, classes) in draws.items():
            columns |= _summaries(name, spill, shape, classes, experiment.coords, experiment.dims)
    for text in prediction.notes("If they are the fit's units, name them with data.row_labels."):
        note(text)
    if not columns:
        raise RunError("the model has no observed site with a value for each row.")
    if not kept.all():
        note(f"predictions are empty where {path} lacks a value: in {(~kept).sum():,} of its rows.")
    table = pd.DataFrame(columns, np.flatnonzero(kept)).reindex(range(len(kept)))
    heading = experiment.config.data.row_labels if labels else "row"
    table.insert(0, str(heading), labels or np.arange(1, len(kept) + 1), allow_duplicates=True)
    return table


def _batches(
    experiment: Experiment, parts: Roles, prediction: Prediction
) -> Iterator[dict[str, tuple[torch.Tensor, list[str]]]]:
    """Draws of shape ``(draws, rows, ...)``, with the names of their classes if they have any."""
    width = max(1, prediction.survey.size("observed"))
    count = max(experiment.config.draws, min(_MOST_DRAWS, _FEW // width))
    size = max(1, _AT_ONCE // width)
    stems = {
        stem: family.members[0]
        for stem, family in group_sites(dict.fromkeys(experiment.survey.names("observed"))).items()
    }
    for start in range(0, count, size):
        found = prediction.draw(min(size, count - start), prediction.survey.names("observed"))
        batch = {}
        for stem, (members, indices) in group_sites({n: v.shape for n, v in found.items()}).items():
            # A loop over a single row leaves one site, which is no family.
            stem = stem if stem in stems else stem.removesuffix("_0")
            if stem not in stems:
                continue
            values = found[members[0]]
            if stems[stem] != stem:
                values = torch.stack([found[member] for member in members], 1)
                values = values.unflatten(1, [*map(len, indices)] or [1])
            if (axis := _row_axis(experiment, parts, stems[stem], stem)) is not None:
                batch[stem] = values.movedim(axis, 1), parts.classes[stems[stem]]
        yield batch


def _row_axis(experiment: Experiment, parts: Roles, first: str, stem: str) -> int | None:
    """The axis of rows in the variable whose first site is ``first``. Its loops come first."""
    site = experiment.survey.sites[first]
    for plate in site.plates:
        if plate.name == experiment.config.data.plate and site.axis(plate) is not None:
            return site.axis(plate)
    whole = {site.axis(plate): plate.full_size for plate in site.plates}
    shape = [whole.get(axis) or size for axis, size in enumerate(site.shape, -len(site.shape))]
    if parts.rows in shape:
        return shape.index(parts.rows) - len(shape)
    return 1 if first != stem else None


def _summaries(
    name: str,
    spill: Spill,
    shape: torch.Size,
    classes: list[str],
    coords: Mapping[str, list[str]],
    dims: Mapping[str, list[str]],
) -> dict[str, np.ndarray]:
    def of(block: np.ndarray) -> dict[str, np.ndarray]:
        found = {f"prob_{label}": (block == code).mean(1) for code, label in enumerate(classes)}
        if len(classes) > 2:
            return found
        block = np.sort(block)
        levels = {f"{100 * q:g}%": block[:, round(q * (block.shape[1] - 1))] for q in _LEVELS}
        wide = block.astype(np.float64, copy=False)
        return {"mean": wide.mean(1), "sd": wide.std(1, ddof=1), **levels, **found}

    with np.errstate(invalid="ignore"):
        found = spill.map_columns(lambda block: of(block.T.contiguous().numpy()))
    whole = {key: values.numpy().reshape(shape[0], -1) for key, values in found.items()}
    entries = shape[1:].numel()
    labels = next(
        (coords[d] for d in dims.get(name, ()) if len(coords.get(d, ())) == entries), None
    )
    names = [f"{name}[{each}]" for each in labels or range(entries)] if entries > 1 else [name]
    return {f"{entry}_{key}": whole[key][:, i] for i, entry in enumerate(names) for key in whole}
