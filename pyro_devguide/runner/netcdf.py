"""Draws as a netCDF file, in time that grows linearly with the number of sites."""

from typing import Any

import numpy as np
import xarray as xr

from pyro_devguide.runner import folder

# HDF5 rewrites a dimension's list of variables for each new one: thousands would take minutes.
MAX_VARIABLES = 200


def netcdf_content(tree: xr.DataTree) -> memoryview:
    """The file that ArviZ opens."""
    groups = {name: _bundled(group.to_dataset()) for name, group in tree.children.items()}
    bundled = xr.DataTree.from_dict(groups)
    return folder.in_memory(lambda file: bundled.to_netcdf(file, engine="h5netcdf"))


def _bundled(dataset: xr.Dataset) -> xr.Dataset:
    """Stack the variables past the limit, by shape, along a dimension that holds their names."""
    names = list(dataset.data_vars)
    families: dict[Any, list[Any]] = {}
    for name in names[MAX_VARIABLES:]:
        variable = dataset.variables[name]
        # A dimension that is named after its site belongs to no other.
        dims = tuple(None if str(dim).startswith(f"{name}_dim") else dim for dim in variable.dims)
        families.setdefault((dims, variable.shape, variable.dtype), []).append(name)
    bundles = {}
    for number, ((dims, _, _), members) in enumerate(families.items()):
        name = f"more_sites_{number}"
        values = np.stack([dataset.variables[member].values for member in members], -1)
        named = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims)]
        coords: dict[Any, Any] = {f"{name}_name": members}
        coords |= {dim: dataset.coords[dim] for dim in dims if dim in dataset.coords}
        bundles[name] = xr.DataArray(values, coords, [*named, f"{name}_name"])
    return dataset[names[:MAX_VARIABLES]].assign(bundles)
