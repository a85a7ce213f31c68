"""Columns from values that are in memory: arrays, nested lists and DataFrames."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_devguide.runner.data.columns import Column, row_name
from pyro_devguide.runner.messages import RunError, quoted


def from_frame(frame: pd.DataFrame, source: str) -> list[Column]:
    """The columns of a DataFrame, and its index if that has a name."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    return [from_values(str(name), _array(series), source) for name, series in frame.items()]


def _array(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype == "string":
        # As objects, the rows share each text. pandas would copy it for every one.
        series = series.cat.rename_categories(series.cat.categories.astype(object))
    return series.to_numpy()


def from_values(name: str, values: Any, source: str) -> Column:
    """A column from an array or nested lists. Anything else becomes a single cell."""
    if isinstance(values, torch.Tensor):
        return Column(name, values.detach().cpu(), source, row_name)
    if not isinstance(values, list | tuple | np.ndarray | pd.Series):
        single = np.empty((), dtype=object)
        single[()] = values
        return Column(name, single, source, row_name)
    cells = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.array(values)
    if cells.dtype == object and cells.size:
        if isinstance(cells.flat[0], np.ndarray):
            cells = np.array([np.asarray(row).tolist() for row in cells], dtype=object)
        kinds = set(map(type, cells.ravel()))
        if kinds & {list, dict}:
            raise RunError(f"{source}: the rows of {quoted(name)} are not all of the same shape.")
        if kinds <= {int, float}:
            cells = np.array(cells.tolist())
    native = cells.astype(cells.dtype.newbyteorder("="), copy=False)  # pandas takes no other.
    return Column(name, native, source, row_name, ".")
