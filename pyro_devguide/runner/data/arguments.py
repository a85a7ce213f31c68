"""Binding columns to the arguments of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch

from pyro_devguide.runner import usercode
from pyro_devguide.runner.data import cells
from pyro_devguide.runner.data.columns import Column, Wanted, find, fold
from pyro_devguide.runner.data.files import read_file
from pyro_devguide.runner.data.tensors import Argument, complete_rows, earliest_date
from pyro_devguide.runner.data.values import from_frame, from_values
from pyro_devguide.runner.messages import NoValuesError, RunError, quoted, suggestion
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import ColumnSpec, DataSpec

_INLINE = "data.values"


@dataclass
class ModelInputs:
    """A model's arguments on the CPU, and what the results should say about them."""

    arguments: dict[str, Any] = field(default_factory=dict)
    # Integer or boolean forms of arguments that are passed as floats unless the model objects.
    exact: dict[str, Callable[[], torch.Tensor]] = field(default_factory=dict)
    # For each argument that has them, its categories or the names of its columns.
    labels: dict[str, list[str]] = field(default_factory=dict)
    # For each argument of categories or dates, the keys that read another table the same way.
    codings: dict[str, dict[str, Any]] = field(default_factory=dict)
    row_labels: list[str] | None = None
    # For each row of the table, whether the arguments have it. None if they have all.
    kept: np.ndarray | None = None


def load_data(spec: DataSpec, parameters: Keywords, dtype: torch.dtype) -> ModelInputs:
    """Read every source, and make each of the model's arguments that the data can supply."""
    data = ModelInputs()
    counts = {column.count for column in spec.columns.values() if column.count}
    for name in [*spec.columns, *counts]:
        parameters.require(name, "data.columns")
    wanted = {name: ColumnSpec() for name in parameters.named if name not in counts} | spec.columns
    columns = _read_sources(spec, _request(spec, wanted, parameters.takes_any))

    sources = {source for name in wanted for source in _sources(name, wanted[name])}
    used = {fold(source) for source in (*sources, spec.row_labels or "")}
    for column in (column for column in columns if fold(column.name) not in used):
        if column.source == _INLINE:
            parameters.require(column.name, _INLINE)
        if parameters.takes_any:
            wanted[column.name] = ColumnSpec()

    arrays: list[Argument] = []
    lone_dates: list[str] = []
    for name, column_spec in wanted.items():
        own, nth = _sources(name, column_spec), column_spec.occurrence
        # The column x cannot stand in for X as well, where the model asks for both.
        others = sources.difference(own)
        free = [column for column in columns if column.name not in others]
        parameter = parameters.named.get(name)
        optional = parameter and parameter.default is not parameter.empty
        if optional and name not in spec.columns and find(free, name) is None:
            continue
        found = [find(free, source, nth) or _absent(columns, source, name) for source in own]
        if found[0].cells.ndim or isinstance(column_spec.source, list):
            arrays.append(Argument(name, column_spec, found, spec))
        elif column_spec.type == "date":
            one_row = replace(found[0], cells=found[0].cells.reshape(1))
            arrays.append(Argument(name, column_spec, [one_row], spec))
            lone_dates.append(name)
        else:
            data.arguments[name] = _single(found[0], name, parameters)

    _fill(data, arrays, spec.missing, dtype)
    for name in lone_dates:
        data.arguments[name] = data.arguments[name].item()
        data.exact.pop(name, None)
    if spec.row_labels:
        labels = (find(columns, spec.row_labels) or _absent(columns, spec.row_labels, None)).cells
        is_cut = data.kept is not None and len(labels) == len(data.kept)
        data.row_labels = _labels(labels[data.kept] if is_cut else labels)
    return data


def load_rows(
    spec: DataSpec, needed: Sequence[str], dtype: torch.dtype
) -> tuple[ModelInputs, np.ndarray]:
    """The ``needed`` of the spec's columns, and whether each row was kept. All rows get labels.

    The other columns only help to find the table. A category outside ``levels`` is added to them.
    """
    data, columns = ModelInputs(), _read_sources(spec, _request(spec, spec.columns, False))
    arguments = []
    for name in needed:
        sources, nth = _sources(name, spec.columns[name]), spec.columns[name].occurrence
        found = [find(columns, source, nth) or _absent(columns, source, name) for source in sources]
        for column in (each for each in found if not each.cells.ndim):
            raise RunError(f"{column.source}: {quoted(column.name)} needs a value for each row.")
        arguments.append(Argument(name, spec.columns[name], found, spec, extend=True))
    read = [part.column for each in arguments for part in each.parts] or [
        column for column in columns if column.cells is not None and column.cells.ndim
    ]
    if not read:
        name, how = next(iter(spec.columns.items()))
        _absent(columns, _sources(name, how)[0], name)
    _fill(data, arguments, spec.missing, dtype)
    labels = find(columns, spec.row_labels) if spec.row_labels else None
    if labels is not None and len(labels.cells) == len(read[0].cells):
        data.row_labels = _labels(labels.cells)
    return data, np.ones(len(read[0].cells), dtype=bool) if data.kept is None else data.kept


def _labels(values: Any) -> list[str]:
    return [cells.label(label) for label in np.ravel(cells.dates_as_text(values))]


def _sources(name: str, spec: ColumnSpec) -> list[str]:
    return spec.source if isinstance(spec.source, list) else [spec.source or name]


def _request(spec: DataSpec, wanted: Mapping[str, ColumnSpec], takes_any: bool) -> Wanted:
    labels = {fold(spec.row_labels)} if spec.row_labels else set()
    names = set(labels)
    for name, column in wanted.items():
        sources = {fold(source) for source in _sources(name, column)}
        names |= sources
        labels |= sources if column.type in ("category", "date") else set()
    return Wanted(spec, frozenset(names), frozenset(labels), takes_any)


def _read_sources(spec: DataSpec, request: Wanted) -> list[Column]:
    columns = [column for path in spec.file for column in read_file(path, request)]
    if spec.function:
        function, _ = usercode.load(spec.function.name, "data.function")
        options = Keywords(function).checked(spec.function.options, "data.function")
        with usercode.blamed_on("data.function"):
            table = function(**options)
        if isinstance(table, pd.DataFrame):
            columns += from_frame(table, "data.function")
        elif isinstance(table, Mapping):
            columns += [from_values(str(name), table[name], "data.function") for name in table]
        else:
            kind = type(table).__name__
            raise RunError(f"data.function returned a {kind}, not a dict or a DataFrame.")
    return columns + [from_values(name, value, _INLINE) for name, value in spec.values.items()]


def _absent(columns: list[Column], name: str, argument: str | None) -> NoReturn:
    if not columns:
        raise RunError(f"the model needs {quoted(name)}, but the config gives no data.")
    sources = " and ".join(dict.fromkeys(column.source for column in columns))
    purpose = f"the model's argument {quoted(argument)}" if argument else "data.row_labels"
    hint = suggestion(name, (column.name for column in columns))
    remedy = f" To use another, write data.columns: {{{argument}: NAME}}." * (name == argument)
    raise NoValuesError(f"{sources}: no column {quoted(name)} for {purpose}. {hint}{remedy}")


def _single(column: Column, name: str, parameters: Keywords) -> Any:
    """A lone value reaches the model as it is, so that it can size a plate."""
    if isinstance(column.cells, torch.Tensor):
        return column.cells
    value = column.cells.item()
    if isinstance(value, str) and column.source != _INLINE and parameters.kind(name) is not str:
        number = cells.parse_number(value, ".") if "," not in value else None
        value = value if number is None else int(value) if value.isdecimal() else number
    if isinstance(value, float) and np.isnan(value):
        raise RunError(f"{column.source}: the value of {quoted(column.name)} is missing.")
    return parameters.value(name, value, column.source)


def _fill(data: ModelInputs, arguments: list[Argument], missing: str, dtype: torch.dtype) -> None:
    """Add the arguments that are tensors."""
    data.kept = kept = complete_rows(arguments, missing)
    earliest = earliest_date(arguments, kept)
    for argument in arguments:
        if argument.how.type == "date":
            argument.count_from(earliest)
        argument.check(dtype, missing)
        if kept is not None:
            argument.keep_rows(kept)
        data.arguments[argument.name] = argument.tensor(dtype)
        argument.note_losses(dtype)
        if coding := argument.coding():
            data.codings[argument.name] = coding
        if (exact := argument.exact()) is not None:
            data.exact[argument.name] = exact
        if argument.labels is not None:
            data.labels[argument.name] = argument.labels
            if argument.how.count:
                data.arguments[argument.how.count] = len(argument.labels)
