"""Reads a new table into a fitted model's arguments, with the fit's codes and time scales."""

import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pyro_devguide.runner.config import overridden, validate
from pyro_devguide.runner.data.arguments import ModelInputs, load_rows
from pyro_devguide.runner.experiment import Experiment
from pyro_devguide.runner.messages import NoValuesError, RunError, listed, note, quoted
from pyro_devguide.runner.roles import Roles
from pyro_devguide.runner.schema import DataSpec

_LAYOUT = ("separator", "decimal", "encoding", "header_line", "skip_lines", "sheet")


class NewRows(NamedTuple):
    """A table to predict for, as the model's arguments."""

    arguments: dict[str, Any]
    kept: np.ndarray
    """For each row of the table, whether the arguments have it."""
    labels: list[str] | None
    unknown: dict[str, torch.Tensor]
    """For each response, the rows that the table leaves open. They hold values from the fit."""


def read_new_rows(
    experiment: Experiment, roles: Roles, path: Path, overrides: Sequence[str]
) -> NewRows:
    """Arguments that have no entry for each row stay as they were in the fit."""
    spec, data, kept = _read(experiment, roles, path, overrides)
    rows, arguments, unknown = int(kept.sum()), dict(experiment.arguments), {}
    for name, value in arguments.items():
        if name in roles.predictors:
            arguments[name] = _as_fitted(data, name, value, rows, path)
        elif name in roles.responses:  # The model may take its size from one.
            arguments[name] = value[torch.arange(rows, device=value.device) % len(value)]
            unknown[name] = ~_fill_in(experiment, spec, name, arguments[name], kept)
        elif name in roles.row_counts:
            arguments[name] = rows
    for name in roles.predictors:
        if levels := data.codings.get(name, {}).get("levels"):
            if count := experiment.config.data.columns[name].count:
                arguments[count] = len(levels)
            if unseen := levels[len(experiment.codings[name]["levels"]) :]:
                note(f"the fit saw no {listed(unseen)} in {quoted(name)}. Each is a new group.")
    return NewRows(arguments, kept, data.row_labels, unknown)


def _fill_in(
    experiment: Experiment, spec: DataSpec, name: str, values: torch.Tensor, kept: np.ndarray
) -> torch.Tensor:
    """Write what the table gives of a response into ``values``, and return those rows."""
    given = torch.zeros(len(values), dtype=torch.bool, device="cpu")
    spec, dtype = (
        spec.model_copy(update={"missing": "drop"}),
        getattr(torch, experiment.config.dtype),
    )
    try:
        with redirect_stderr(io.StringIO()):
            data, present = load_rows(spec, [name], dtype)
        found = _as_fitted(data, name, values, int(present.sum()), spec.file[0])
        levels = (each.get(name, {}).get("levels") for each in (data.codings, experiment.codings))
        if len(present) != len(kept) or len(set(map(repr, levels))) > 1:
            raise RunError("it has other rows than the other columns, or a class that is new.")
    except NoValuesError:
        return given
    except RunError as fault:
        note(f"the predictions do not use the values given for {quoted(name)}: {fault}")
        return given
    given = torch.from_numpy(present[kept])
    values[given.to(values.device)] = found[torch.from_numpy(kept[present]).to(found.device)]
    return given


def _as_fitted(
    data: ModelInputs, name: str, fitted: torch.Tensor, rows: int, path: Path
) -> torch.Tensor:
    value = data.arguments[name]
    if not torch.is_tensor(value) or value.shape != (rows, *fitted.shape[1:]):
        raise RunError(
            f"{path}: {quoted(name)} has the shape {tuple(np.shape(value))}, but "
            f"{(rows, *fitted.shape[1:])} is needed to match the fit and the other columns."
        )
    if value.is_floating_point() and not fitted.is_floating_point():
        if name not in data.exact:
            raise RunError(f"{path}: {quoted(name)} must hold whole numbers, as it did in the fit.")
        value = data.exact[name]()
    return value.to(fitted)


def _read(
    experiment: Experiment, roles: Roles, path: Path, overrides: Sequence[str]
) -> tuple[DataSpec, ModelInputs, np.ndarray]:
    """The first reading that works, or else the fault of the first."""
    if experiment.config.data.function:
        note(
            f"data.function is not applied to {path}: it must hold the columns as that gives them."
        )
    dtype, faults = getattr(torch, experiment.config.dtype), []
    for spec in _readings(experiment, roles, path, overrides):
        try:
            with redirect_stderr(io.StringIO()) as notes:
                data = load_rows(spec, roles.predictors, dtype)
        except RunError as fault:
            faults.append(fault)
        else:
            sys.stderr.write(notes.getvalue())
            return spec, *data
    raise faults[0]


def _readings(
    experiment: Experiment, roles: Roles, path: Path, overrides: Sequence[str]
) -> Iterator[DataSpec]:
    """The new file may be saved another way. So the fit's layout is tried only if need be."""
    if other := next((each for each in overrides if not each.startswith("data.")), None):
        raise RunError(f"{quoted(other)}: predict takes only keys that say how to read the data.")
    settings = experiment.config.resolved()
    fitted = settings["data"] | {"file": [str(path.resolve())], "values": {}, "function": None}
    columns = {
        name: fitted["columns"].get(name, {}) | experiment.codings.get(name, {}) | {"count": None}
        for name in (*roles.predictors, *roles.responses)
    }
    detected = {key: value for key, value in fitted.items() if key not in _LAYOUT}
    # An encoding had to be named because it is not one that detection finds.
    layouts = [detected | {"encoding": "utf-8"}] * bool(fitted["encoding"])
    layouts += [fitted, detected] if layouts else [detected, fitted]
    unformatted = {name: column | {"format": None} for name, column in columns.items()}
    tried = []
    for layout, spelling in itertools.product(layouts, (columns, unformatted)):
        trial = overridden(settings | {"data": layout | {"columns": spelling}}, overrides)
        if (spec := validate(trial, path).data) not in tried:
            tried.append(spec)
            yield spec
