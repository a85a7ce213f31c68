"""Ranks fits to the same data by how well they predict it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from pyro_devguide.fitting.loo import Loo, standard_error
from pyro_devguide.fitting.result import FitResult

if TYPE_CHECKING:
    import pandas as pd


def compare(
    results: Mapping[str, FitResult], *, sites: Sequence[str] | None = None
) -> pd.DataFrame:
    """Rank fits by their leave-one-out estimates, the best first.

    Args:
        results: Fits to the same observations, by name.
        sites: The observed sites to predict. By default, all.

    Returns:
        For each fit, its ``elpd`` and ``se``; the ``difference`` by which it falls short of the
        best, and that difference's standard error; and how many observations have too high a
        Pareto k. A difference of under two such errors, or under 4, decides little.

    Examples:
        >>> def centred_on_zero(y):
        ...     spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
        ...     with pyro.plate("rows", len(y)):
        ...         pyro.sample("y", dist.Normal(0.0, spread), obs=y)
        >>> many = 3 + torch.randn(50)
        >>> fits = {"zero": dg.fit(centred_on_zero, many), "free": dg.fit(model, many)}
        >>> list(dg.compare(fits).index)
        ['free', 'zero']
    """
    is_named = isinstance(results, Mapping) and results
    if not is_named or not all(isinstance(each, FitResult) for each in results.values()):
        raise TypeError("compare takes a dict of names and results, such as {'linear': result}.")
    check_same_data({name: result._observed_values(sites) for name, result in results.items()})
    return ranked({name: result.loo(sites=sites) for name, result in results.items()})


def check_same_data(observed: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
    """Sites may be named and split differently, if their values come in the same order."""
    first, *others = observed
    flat = {name: torch.cat(list(values.values())) for name, values in observed.items()}
    for name in others:
        is_as_long = len(flat[name]) == len(flat[first])
        if not (is_as_long and flat[name].allclose(flat[first], 1e-6, 1e-30, equal_nan=True)):
            sizes = [{s: len(v) for s, v in [*observed[n].items()][:5]} for n in (first, name)]
            raise ValueError(
                f"Fits {first!r} and {name!r} were given different data: they observe {sizes[0]} "
                f"and {sizes[1]} values, which are not the same. Fit both to the same rows, in the "
                "same order and units, or name the sites that they share with sites=."
            )


def ranked(estimates: Mapping[str, Loo]) -> pd.DataFrame:
    import pandas as pd

    order = sorted(estimates, key=lambda name: -estimates[name].elpd)
    best, rows = estimates[order[0]], []
    for loo in map(estimates.__getitem__, order):
        difference = best.elpd - loo.elpd, standard_error(best.pointwise - loo.pointwise)
        rows.append((loo.elpd, loo.se, *difference, int((loo.pareto_k > loo.largest_k).sum())))
    columns = ["elpd", "se", "difference", "difference_se", "high_k"]
    return pd.DataFrame(rows, pd.Index(order, name="fit"), columns)
