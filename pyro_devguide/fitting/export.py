"""A sampler's draws as a summary table, and as a tree in ArviZ's layout."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pyro.distributions import ImproperUniform

from pyro_devguide.capture.record import frames
from pyro_devguide.errors import FitWarning
from pyro_devguide.mcmc.mixing import Mixing
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.model.structure import SiteNode
from pyro_devguide.posterior import tables
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.likelihood import Likelihood
from pyro_devguide.posterior.observations import Observations
from pyro_devguide.posterior.replicating import CannotSample
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.posterior.sweep import full_shape

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Dims = Mapping[str, Sequence[str]]
_DRAWS, _FEWEST_DRAWS = 4000, 200
_VALUES = 2**25  # That a summary draws at once.


def summary(
    sampler: Sampler,
    names: Sequence[str],
    draws: int | None,
    quantiles: Sequence[float],
    coords: tables.Labels | None,
    dims: Dims | None,
) -> pd.DataFrame:
    import pandas as pd

    label = partial(tables.dataset, sites=sampler.data.survey.sites, coords=coords, dims=dims)
    if isinstance(sampler, ChainSampler):
        posterior = label(sampler.at(sampler.rows(None), names), chains=sampler.chains)
        return tables.summarise(posterior, quantiles, lambda part: Mixing.of(part)._asdict())
    if draws is not None or not names:
        return tables.summarise(label(sampler.draws(draws or 1, names)), quantiles)
    counts, values = _affordable(sampler, names), Values()
    for count in sorted(set(counts.values()), reverse=True):
        values |= sampler.draws(count, [name for name in counts if counts[name] == count])
    runs = itertools.groupby(counts, counts.__getitem__)
    return pd.concat(tables.summarise(label({n: values[n] for n in r}), quantiles) for _, r in runs)


def _affordable(sampler: Sampler, names: Sequence[str]) -> dict[str, int]:
    """How many draws each site gets. A site with a value for each row costs the others none."""
    shapes = {name: full_shape(sampler.data.survey.sites[name], sampler.data) for name in names}
    families = [each.members for each in tables.group_sites(shapes).values()]
    sizes = {family[0]: len(family) * shapes[family[0]].numel() for family in families}
    ranked = sorted(sizes, key=sizes.__getitem__)
    totals = dict(zip(ranked, itertools.accumulate(map(sizes.__getitem__, ranked)), strict=True))
    fewer = max(_FEWEST_DRAWS, _VALUES // max(1, sum(sizes.values())))
    return {
        name: _DRAWS if totals[family[0]] * _DRAWS <= _VALUES else fewer
        for family in families
        for name in family
    }


def tree(
    sampler: Sampler,
    draws: int | None,
    predictive: bool,
    log_likelihood: bool,
    prior: bool,
    coords: tables.Labels | None,
    dims: Dims | None,
) -> xr.DataTree:
    import xarray as xr

    data, groups, chains, count = sampler.data, {}, 1, draws or 1000
    names, observed = data.reported(*LATENT, "deterministic"), data.reported("observed")
    label = partial(tables.dataset, sites=data.survey.sites, coords=coords, dims=dims)
    if isinstance(sampler, ChainSampler):
        rows, chains = sampler.rows(draws), sampler.chains
        values, count = sampler.at(rows, names), len(rows)
        groups["sample_stats"] = sampler.sample_stats(rows)
    else:
        values = sampler.draws(count, names)
    groups = {"posterior": label(values, chains=chains), **groups}
    is_whole = all(
        data.reported(*k) == data.survey.names(*k) for k in (LATENT, ["observed", "factor"])
    )
    if log_likelihood and is_whole and (scored := Observations(data)).sites:
        scores = Likelihood(sampler, scored).drawn(count, values)
        rows_of = {
            name: _of_rows(
                data.survey.sites[name], data.structure.sites[name], scored.sites[name].rows
            )
            for name in scores
        }
        named = {
            n: d
            for n, d in (dims or {}).items()
            if n in rows_of and rows_of[n].shape == data.survey.sites[n].shape
        }
        groups["log_likelihood"] = label(scores, sites=rows_of, dims=named, chains=chains)
        groups["log_likelihood"].attrs.update(left_out=", ".join(scored.unscored))
    if observed and predictive:
        given = Observations(data, observed).sites
        shown = {name: each.shown for name, each in given.items() if each.shown is not None}
        groups["observed_data"] = label(shown, chains=None)
        try:
            groups["posterior_predictive"] = label(
                sampler.replicates(count, observed, values), chains=chains
            )
        except CannotSample as error:
            message = f"The tree has no predictive draws. {error.cause}"
            warnings.warn(message, FitWarning, stacklevel=frames.user_level())
    if prior:
        if flat := [n for n, site in data.survey.sites.items() if site.family is ImproperUniform]:
            raise ValueError(f"Site {flat[0]!r} has a flat prior, which has no draws.")
        replicated = observed if "posterior_predictive" in groups else []
        fixed = [name for name in data.survey.names("observed") if name not in replicated]
        found = sampler.replicates(count, [*names, *replicated], {}, fixed)
        groups["prior"] = label({name: found[name] for name in names})
        if replicated:
            groups["prior_predictive"] = label({name: found[name] for name in replicated})
    return xr.DataTree.from_dict({key: tables.without_slashes(g) for key, g in groups.items()})


def _of_rows(site: tables.TracedSite, node: SiteNode, rows: Sequence[int]) -> tables.TracedSite:
    """A site without the dimensions that lie within one observation."""
    split = len(rows) - (len(node.shape) - node.events)
    shape = site.shape[: max(0, len(site.shape) - site.event_dim + split)]
    return dataclasses.replace(site, shape=shape, event_dim=split)
