"""The names of a model's dimensions, and the labels that a user gives them."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior import tables


def dimensions(survey: Survey) -> dict[str, tuple[tuple[str, int], ...]]:
    """For each site, the name and size that its loops and dimensions have in a tree."""
    found: dict[str, tuple[tuple[str, int], ...]] = {}
    shapes = {name: site.shape for name, site in survey.sites.items()}
    for stem, (members, indices) in tables.group_sites(shapes).items():
        site = survey.sites[members[0]]
        names = tables.index_names(stem, len(indices))
        names += tables.dimension_names(stem, site, len(site.shape), ())
        whole = {plate.name: plate.full_size for plate in site.plates}
        sizes = zip(names, (*map(len, indices), *site.shape), strict=True)
        named = tuple((name, whole.get(name) or size) for name, size in sizes)
        found |= dict.fromkeys(members, named)
    return found


def check_labels(coords: tables.Labels, survey: Survey) -> None:
    sizes = survey.plate_sizes | {
        n: size for each in dimensions(survey).values() for n, size in each
    }
    for name, labels in coords.items():
        if name not in sizes:
            raise ValueError(
                f"coords names {name!r}, but the model has no such plate or dimension; the first "
                f"few are {list(sizes)[:10]}."
            )
        if len(labels) != sizes[name]:
            raise ValueError(
                f"coords gives {len(labels):,} labels for {name!r}, of size {sizes[name]:,}."
            )


def copied_labels(coords: Any) -> dict[str, Any]:
    """Labels that no later change of ``coords`` can reach."""
    coords = {} if coords is None else coords
    if not isinstance(coords, Mapping) or not all(
        isinstance(each, Iterable) and not isinstance(each, str | set) for each in coords.values()
    ):
        raise TypeError(
            "coords takes a list of labels for each plate, as in {'teams': ['a', 'b']}."
        )
    return {
        name: labels
        if hasattr(labels, "levels")
        else list(_items(labels))  # Such an index is fixed.
        for name, labels in coords.items()
    }


def plain_labels(coords: tables.Labels) -> dict[str, list[Any]]:
    """As numbers and texts, which can be saved, and are equal however a label was typed."""
    return {name: list(map(_plain, _items(labels))) for name, labels in coords.items()}


def _items(labels: Any) -> Any:
    return labels.tolist() if isinstance(labels, Tensor) else labels


def _plain(label: Any) -> int | float | str:
    if isinstance(label, np.datetime64):
        label = label.astype("datetime64[us]")
    if isinstance(label, np.generic | Tensor):
        label = label.item()
    if isinstance(label, datetime.date):
        return label.isoformat().removesuffix("T00:00:00")
    if isinstance(label, tuple):
        return ", ".join(str(_plain(level)) for level in label)
    if type(label) is float:
        return int(label) if label.is_integer() else label
    return label if type(label) is int else str(label)
