"""Ranks fits to the same data by how well they predict it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_devguide.errors import listed
from pyro_devguide.fitting.result import FitResult
from pyro_devguide.fitting.validation.loo import Loo, Scored, standard_error

if TYPE_CHECKING:
    import pandas as pd


def compare(
    results: Mapping[str, FitResult | Loo],
    *,
    sites: Sequence[str] | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Rank fits by their leave-one-out estimates, the best first.

    If any has trained parameters or is a point estimate, all are scored by `FitResult.kfold`.

    Args:
        results: Fits to the same observations, or their estimates, by name.
        sites: The observed sites and factors to predict. By default, all.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        For each fit, its ``elpd`` and ``se``; the ``difference`` by which it falls short of the
        best, and that difference's standard error; its ``p_loo``; its ``weight`` in the mixture of
        the fits that predicts best (Yao et al., 2018); and for how many observations a ``high_k``
        leaves the estimate in doubt. A difference under two such errors, or 4, decides little.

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
    if not is_named or not all(isinstance(each, FitResult | Loo) for each in results.values()):
        raise TypeError("compare takes a dict of names and results, such as {'linear': result}.")
    refits = needs_refits(results, sites)
    estimates = {
        name: each
        if isinstance(each, Loo)
        else (each.kfold if refits else each.loo)(sites=sites, progress=progress)
        for name, each in results.items()
    }
    return ranked(estimates)


def needs_refits(results: Mapping[str, FitResult | Loo], sites: Sequence[str] | None) -> bool:
    """Check that fits score the same observations, and say if `FitResult.loo` would flatter any."""
    scored = {
        n: r._scored if isinstance(r, Loo) else r._fitted.scored(sites) for n, r in results.items()
    }
    (first, standard), *others = scored.items()
    for name, other in others:
        if standard and other and (difference := _difference(standard, other)):
            raise ValueError(f"Fits {first!r} and {name!r} {difference}")
    fits = [each._fitted for each in results.values() if isinstance(each, FitResult)]
    return any(fitted.trained or fitted.point_estimates() for fitted in fits)


def _difference(first: Scored, second: Scored) -> str | None:
    sizes = len(first.values), len(second.values)
    if bool(first.unscored) != bool(second.unscored):
        return (
            f"score different observations: {listed(first.unscored or second.unscored)} depends on "
            "data, but belongs to no rows. Give it a term for each row, in a plate, or name the "
            "sites to predict with sites=."
        )
    if all(sizes):
        is_same = sizes[0] == sizes[1] and first.values.allclose(second.values, 1e-6, 1e-30)
    else:  # Factors have no values, but arguments.
        is_same = not (first.arrays and second.arrays and first.arrays.isdisjoint(second.arrays))
    if not is_same:
        return (
            f"were given different data: they observe {sizes[0]:,} and {sizes[1]:,} values, which "
            "are not the same. Fit both to the same rows, in the same order and units and with the "
            "same rows censored, or name the sites that they share with sites=."
        )
    if len(first.counts) != len(second.counts):
        return (
            f"score {len(first.counts):,} and {len(second.counts):,} observations, so they leave "
            "out different things. Give both the same rows, censored ones too, and use a plate, or "
            "to_event, for the same dimensions in both."
        )
    return None


def ranked(estimates: Mapping[str, Loo]) -> pd.DataFrame:
    import pandas as pd

    order = sorted(estimates, key=lambda name: -estimates[name].elpd)
    ordered = [estimates[name] for name in order]
    terms = torch.stack([loo.pointwise for loo in ordered])
    if all(loo._scored and len(loo._scored.values) for loo in ordered):
        # Censored rows may lie among the others in one model, and after them in another.
        for row, loo in zip(terms, ordered, strict=True):
            row.copy_(row[(loo._scored.counts == 0).argsort(stable=True)])  # type: ignore[union-attr]
    columns = {
        "elpd": [loo.elpd for loo in ordered],
        "se": [loo.se for loo in ordered],
        "difference": [ordered[0].elpd - loo.elpd for loo in ordered],
        "difference_se": [standard_error(terms[0] - row) for row in terms],
        "p_loo": [loo.p_loo for loo in ordered],
        "weight": _stacking_weights(terms.numpy()),
        "high_k": [int(loo.doubtful.sum()) for loo in ordered],
    }
    return pd.DataFrame(columns, pd.Index(order, name="fit"))


def _stacking_weights(terms: np.ndarray) -> np.ndarray:
    """The weights, one for each row of log densities, under which their mixture scores best."""
    from scipy import optimize

    with np.errstate(invalid="ignore"):
        densities = np.nan_to_num(np.exp(terms - terms.max(0)), nan=1.0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Its minimum over positive weights has them add up to one."""
        mixture = weights @ densities
        return weights.sum() - np.log(mixture).mean(), 1 - (densities / mixture).mean(1)

    start, bounds = np.full(len(terms), 1 / len(terms)), [(1e-12, None)] * len(terms)
    weights = optimize.minimize(loss, start, jac=True, bounds=bounds, tol=1e-14).x
    return (weights / weights.sum()).round(8)
