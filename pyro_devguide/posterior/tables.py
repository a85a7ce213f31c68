"""Draws as labelled arrays: an xarray ``Dataset``, and a table that summarises one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.model.arguments import numbers_of
from pyro_devguide.model.survey import TracedSite

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Labels = Mapping[str, Sequence[Any]]
_INDEXED = re.compile(r"(.*?[^\d_].*?)((?:_(?:0|[1-9]\d{0,17})){1,3})")
_DRAW_DIMS = ("chain", "draw")


class Variable(NamedTuple):
    """One site, or a family ``x_0``, ``x_1``, ... of like sites that fills a grid of indices."""

    members: list[str]
    indices: list[list[int]]


def group_sites(shapes: Mapping[str, Any]) -> dict[str, Variable]:
    """Gather indexed sites of equal ``shapes`` under their stem, in the model's order."""
    families: dict[str, dict[tuple[int, ...], str]] = {}
    for name in shapes:
        if match := _INDEXED.fullmatch(name):
            key = tuple(map(int, match[2].split("_")[1:]))
            families.setdefault(match[1], {})[key] = name
    stacked: dict[str, tuple[str, Variable]] = {}
    for stem, family in families.items():
        kinds = {(len(key), shapes[name]) for key, name in family.items()}
        if stem in shapes or len(family) < 2 or len(kinds) > 1:
            continue
        indices = [sorted(set(column)) for column in zip(*family, strict=True)]
        if np.prod([float(len(column)) for column in indices]) == len(family):
            variable = Variable([family[key] for key in itertools.product(*indices)], indices)
            stacked.update(dict.fromkeys(family.values(), (stem, variable)))
    return dict(stacked.get(name, (name, Variable([name], []))) for name in shapes)


def dataset(
    values: Mapping[str, Tensor],
    sites: Mapping[str, TracedSite],
    coords: Labels | None,
    dims: Mapping[str, Sequence[str]] | None,
    chains: int | None = 1,
) -> xr.Dataset:
    """Name the dimensions of ``values``, whose first runs over the draws of ``chains``, if any."""
    import xarray as xr

    drawn = chains is not None
    groups = group_sites(
        {
            name: (v.shape, sites[name].plates and _plate_names(sites[name]))
            for name, v in values.items()
        }
    )
    reserved = {*groups, *_DRAW_DIMS}
    sizes: dict[str, int] = {}
    labels: dict[str, Any] = {}
    variables = {}
    for name, (members, indices) in groups.items():
        lead = values[members[0]].shape[: int(drawn)]
        shape = values[members[0]].shape[int(drawn) :]
        stack = torch.stack([values[member] for member in members], len(lead))
        array = numbers_of(stack).reshape((*lead, *map(len, indices), *shape))

        names = index_names(name, len(indices))
        labels.update(zip(names, indices, strict=True))
        names += dimension_names(name, sites[members[0]], len(shape), (dims or {}).get(name, ()))
        for axis, size in enumerate(array.shape[len(lead) :]):
            # xarray allows a name one size, and a variable cannot also be a dimension.
            while names[axis] in reserved or sizes.setdefault(names[axis], size) != size:
                names[axis] += "_"
            labels.setdefault(names[axis], range(size))
        if chains is not None:
            names = [*_DRAW_DIMS, *names]
            array = array.reshape(chains, lead[0] // chains, *array.shape[1:])
            labels.update(chain=range(chains), draw=range(array.shape[1]))
        variables[name] = names, array

    for dim, given in (coords or {}).items():
        if dim in sizes and len(given) != sizes[dim]:
            raise ValueError(f"coords gives {len(given)} labels for {dim!r}, of size {sizes[dim]}.")
    found = {dim: (dim, np.asarray(each)) for dim, each in labels.items()}
    for dim, given in (coords or {}).items():
        found |= _coordinates(dim, given) if dim in sizes else {}
    return xr.Dataset(variables, coords=found)


def _coordinates(dim: str, given: Sequence[Any]) -> dict[str, tuple[str, np.ndarray]]:
    """Labels in types that netCDF can hold. Several levels are joined, and each is also kept."""
    import pandas as pd

    def plain(labels: Any) -> np.ndarray:
        index = pd.Index(list(labels))
        if isinstance(index, pd.PeriodIndex):
            index = index.to_timestamp()
        if index.inferred_type in ("date", "datetime", "datetime64"):
            return pd.to_datetime(index, utc=True).tz_localize(None).to_numpy()
        return index.to_numpy() if index.dtype.kind in "biufm" else np.array(list(map(str, index)))

    labels = given.tolist() if isinstance(given, Tensor) else given
    index = labels if isinstance(labels, pd.MultiIndex) else pd.Index(list(labels))
    if not isinstance(index, pd.MultiIndex):
        return {dim: (dim, plain(index))}
    levels = [plain(index.get_level_values(i)) for i in range(index.nlevels)]
    joined = np.array([", ".join(key) for key in zip(*map(_texts, levels), strict=True)])
    names = [f"{dim}_{i if name is None else name}" for i, name in enumerate(index.names)]
    return {dim: (dim, joined)} | {n: (dim, v) for n, v in zip(names, levels, strict=True)}


def _texts(labels: np.ndarray) -> list[str]:
    is_time = labels.dtype.kind == "M"
    return list(map(str, np.datetime_as_string(labels, "auto") if is_time else labels))


def without_slashes(data: xr.Dataset) -> xr.Dataset:
    """A ``DataTree`` reads a slash as a path, so write the scopes in names with dots."""
    taken, renamed = set(data.variables), {}
    for name in map(str, data.variables):
        if "/" in name:
            new = name.replace("/", ".")
            while new in taken:
                new += "_"
            taken.add(new)
            renamed[name] = new
    return data.rename(renamed) if renamed else data


def summarise(
    posterior: xr.Dataset,
    quantiles: Sequence[float],
    more: Callable[[np.ndarray], Mapping[str, np.ndarray]] = lambda draws: {},
) -> pd.DataFrame:
    """One row for each scalar that varies, named like ``slope[height]``.

    ``more`` gives further columns by name, from draws of shape ``(chains, draws, scalars)``.
    """
    import pandas as pd

    rows: list[str] = []
    blocks = []
    extra: Mapping[str, np.ndarray] = {}
    for name, variable in posterior.variables.items():
        if name in posterior.coords:
            continue
        labels = [_texts(posterior.variables[dim].values) for dim in variable.dims[2:]]
        draws = variable.values.reshape(variable.shape[0] * variable.shape[1], -1)
        keys = itertools.compress(itertools.product(*labels), shown := _worth_showing(draws))
        rows += [f"{name}[{', '.join(key)}]" if key else str(name) for key in keys]
        draws = draws if shown.all() else draws[:, shown]
        for start in range(0, draws.shape[1], 1024):
            part = np.ascontiguousarray(draws[:, start : start + 1024].T, dtype=np.float64)
            with np.errstate(invalid="ignore", over="ignore"):
                moments = [part.mean(1), part.std(1, ddof=min(1, len(draws) - 1))]
                levels = np.quantile(part, quantiles, axis=1)
            extra = more(part.T.reshape(*variable.shape[:2], -1))
            blocks.append(np.stack([*moments, *levels, *extra.values()], 1))
    columns = ["mean", "sd", *(f"{100 * level:g}%" for level in quantiles), *extra]
    table = np.concatenate([np.zeros((0, len(columns))), *blocks])
    return pd.DataFrame(table, pd.Index(rows, name="site"), columns)


def _worth_showing(draws: np.ndarray) -> np.ndarray:
    """The entries that vary. Point estimates all stay, as do classes, which may be certain."""
    varies = (draws != draws[0]).any(0)
    if varies.all() or not varies.any() or np.array_equal(draws, draws.astype(np.float64).round()):
        return np.ones_like(varies)
    return varies


def _plate_names(site: TracedSite) -> tuple[str, ...]:
    return tuple(plate.name for plate in site.plates)


def index_names(stem: str, loops: int) -> list[str]:
    return [f"{stem}_index" + f"_{i}" * (loops > 1) for i in range(loops)]


def dimension_names(name: str, site: TracedSite, count: int, given: Sequence[str]) -> list[str]:
    """Plates name their dimensions; ``given`` names the others, from the right."""
    names: list[str | None] = [None] * count
    for plate in site.plates:
        if (axis := site.axis(plate)) is not None:
            names[axis] = plate.name
    unnamed = [axis for axis in range(count) if names[axis] is None]
    if len(given) > len(unnamed):
        raise ValueError(
            f"dims gives {list(given)} for {name!r}, which has {len(unnamed)} unnamed."
        )
    for axis, dim in zip(reversed(unnamed), reversed(given), strict=False):
        names[axis] = dim
    return [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(names)]
