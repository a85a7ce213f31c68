"""What ``fit`` returns."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pyro
import torch
from torch import Tensor

from pyro_devguide.data.sources import data_of
from pyro_devguide.fitting import plots
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.refine import Posterior
from pyro_devguide.mcmc.mixing import Mixing
from pyro_devguide.model.survey import LATENT
from pyro_devguide.posterior import tables
from pyro_devguide.posterior.stored import ChainSampler

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


class FitResult:
    """A fitted posterior.

    Attributes:
        method: where the draws come from: "variational" for the guide, or "mcmc" for chains.
        guide: the trained guide.
        losses: each step's loss, on the CPU; NaN where the step was skipped.
        steps: the number of steps taken.
        backend: what ran the last of them: "native", "inductor", "cuda-graph", "replay" or "eager".
        converged: whether the guide had stopped changing or, after sampling, the chains had mixed.
        interrupted: whether Ctrl-C or a callback ended the fit.
        elbo: an estimate of the final ELBO, a lower bound on the log evidence.
        pareto_k: the tail shape of the guide's importance weights. Below 0.7 it covers the
            posterior near it. NaN if it could not be computed.
        problems: why the fit is not reliable, and what to try.

    Examples:
        >>> result = dg.fit(model, y)
        >>> result.draws(100)["mean"].shape, result.predictive(100)["y"].shape
        (torch.Size([100]), torch.Size([100, 3]))
    """

    def __init__(self, run: Run, posterior: Posterior, refit: Callable[..., FitResult]) -> None:
        self.guide = run.trainer.guide
        self.losses: Tensor = run.losses()
        self.steps: int = run.step
        self.backend: str | None = run.backend
        self.converged: bool = posterior.converged
        self.interrupted: bool = run.stopped
        self.elbo, self.pareto_k, self.problems, *_ = posterior.diagnosis
        self._state, self._sampler, self._refit = run.state_dict(), posterior.sampler, refit
        self._streams, self._calls = run.streams, itertools.count()
        self._store = pyro.get_param_store().get_state()

    @property
    def method(self) -> str:
        return "mcmc" if isinstance(self._sampler, ChainSampler) else "variational"

    @property
    def reliable(self) -> bool:
        """Whether the fit converged and passed every check against the posterior."""
        return not self.problems

    def __repr__(self) -> str:
        guide = getattr(self.guide, "__name__", type(self.guide).__name__)
        return (
            f"FitResult(method={self.method}, guide={guide}, steps={self.steps}, "
            f"elbo={self.elbo:.6g}, converged={self.converged}, pareto_k={self.pareto_k:.2f}, "
            f"reliable={self.reliable})"
        )

    def draws(
        self, count: int = 1000, *, sites: Sequence[str] | None = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw the latent and deterministic sites, each with shape ``(count, *site shape)``.

        Each call gives new draws, in a sequence set by the fit's seed, unless ``seed`` is given.
        Chains have only so many, which come in random order and repeat when they run out.

        Args:
            count: How many draws to make.
            sites: The sites to return. By default, all.
            seed: Makes the draws repeatable.
        """
        names = _chosen(sites, self._sampler.data.reported(*LATENT, "deterministic"))
        with self._drawing(count, seed):
            return self._sampler.draws(count, names)

    def predictive(
        self,
        count: int = 1000,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        sites: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """Draw the observed sites from the posterior predictive distribution.

        With no arguments for the model, this replicates the fitted data. With new ones, an
        observation may be ``None``, and a latent site whose shape changes is drawn from its prior.

        Args:
            count: How many draws to make.
            *args: New arguments for the model.
            kwargs: New keyword arguments.
            sites: The sites to return. By default, all.
            seed: Makes the draws repeatable.

        Returns:
            Draws by site, each of shape ``(count, *site shape)``.
        """
        sampler, data = self._sampler, self._sampler.data
        with self._drawing(count, seed):
            if args or kwargs:
                new = data_of(data.user_model, (args, kwargs or {}), self._streams)
                posterior = set(data.survey.names(*LATENT, "factor"))
                outputs = [name for name in new.survey.sites if name not in posterior]
                return sampler.predictions(count, _chosen(sites, outputs), new)
            if data.reported("observed") != data.survey.names("observed"):
                raise ValueError(
                    "The fit saw only batches, so pass predictive() the model's arguments."
                )
            names = _chosen(sites, data.reported("observed"))
            return sampler.replicates(count, names, sampler.draws(count, data.reported(*LATENT)))

    def summary(
        self,
        draws: int | None = None,
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
        sites: Sequence[str] | None = None,
        coords: tables.Labels | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> pd.DataFrame:
        """A table with the mean, sd and quantiles of each scalar in the posterior.

        It uses 4,000 draws, or fewer for a very large model. After sampling it uses all the
        chains' draws, and adds ``ess_bulk``, ``ess_tail`` and ``r_hat``. See ``to_datatree`` for
        the labels.
        """
        sampler, survey = self._sampler, self._sampler.data.survey
        if isinstance(sampler, ChainSampler):
            values = self._in_chains(sampler, sampler.rows(None), sites)
            posterior = tables.dataset(values, survey.sites, coords, dims, sampler.chains)
            return tables.summarise(posterior, quantiles, lambda part: Mixing.of(part)._asdict())
        draws = draws if draws is not None else min(4000, max(200, 2**25 // self._sampler.elements))
        values = self.draws(draws, sites=sites, seed=0)
        return tables.summarise(tables.dataset(values, survey.sites, coords, dims), quantiles)

    def to_datatree(
        self,
        draws: int | None = None,
        *,
        predictive: bool = True,
        coords: tables.Labels | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> xr.DataTree:
        """The posterior in ArviZ's layout, with plates as dimensions.

        Sites ``x_0``, ``x_1``, ... become one variable ``x`` with the dimension ``x_index``.

        Args:
            draws: how many in all. By default 1,000 from a guide, and all that chains have. Chains
                are thinned evenly, and come with ``sample_stats``.
            predictive: whether to add ``posterior_predictive`` and ``observed_data``.
            coords: labels, by the name of a plate or other dimension.
            dims: by site, names for the dimensions that are not plates.
        """
        import xarray as xr

        sampler, survey = self._sampler, self._sampler.data.survey
        observed = sampler.data.reported("observed") if predictive else []
        groups, chains, count = {}, 1, 1000 if draws is None else draws
        _check_count(count)
        if isinstance(sampler, ChainSampler):
            rows, chains = sampler.rows(draws), sampler.chains
            values, count = self._in_chains(sampler, rows), len(rows)
            groups["sample_stats"] = sampler.sample_stats(rows)
        else:
            values = self.draws(count, seed=0)
        label = functools.partial(tables.dataset, sites=survey.sites, coords=coords, dims=dims)
        if observed:
            with self._drawing(count, 1):
                replicates = sampler.replicates(count, observed, values)
                observations = sampler.observations(observed)
            groups["posterior_predictive"] = label(replicates, chains=chains)
            groups["observed_data"] = label(observations, chains=None)
        posterior = label(values, chains=chains)
        posterior.attrs.update(
            inference_library="pyro_devguide",
            method=self.method,
            steps=self.steps,
            elbo=self.elbo,
            pareto_k=self.pareto_k,
            converged=int(self.converged),  # netCDF has no booleans.
            reliable=int(self.reliable),
        )
        groups = {"posterior": posterior, **groups}
        return xr.DataTree.from_dict({key: tables.without_slashes(g) for key, g in groups.items()})

    def plot_loss(self, ax: Axes | None = None) -> Axes:
        """Plot the losses, on ``ax`` or on a new figure."""
        return plots.plot_loss(self.losses, ax)

    def resume(
        self, *, steps: int | None = None, max_steps: int | None = None, **options: Any
    ) -> FitResult:
        """Train on: for exactly ``steps`` more, or until converged, within ``max_steps`` more."""
        with self._own_parameters():
            return self._refit(self._state, steps, max_steps, **options)

    def state_dict(self) -> dict[str, Any]:
        """What ``fit(resume=...)`` takes: CPU tensors and plain Python, with a version."""
        return checkpoint.copied(self._state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a file that loads with ``weights_only=True``."""
        checkpoint.save(self._state, path)

    def _in_chains(
        self, sampler: ChainSampler, rows: Tensor, sites: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        names = _chosen(sites, sampler.data.reported(*LATENT, "deterministic"))
        with self._drawing(len(rows), 0):
            return sampler.at(rows, names)

    @contextmanager
    def _own_parameters(self) -> Iterator[None]:
        """Run on this fit's parameters, even if the param store was cleared or reused since."""
        with (
            pyro.get_param_store().scope(self._store.copy()),
            pyro.settings.context(module_local_params=False),
        ):
            yield

    @contextmanager
    def _drawing(self, count: int, seed: int | None) -> Iterator[None]:
        _check_count(count)
        position = ("call", next(self._calls)) if seed is None else ("seed", seed)
        with self._own_parameters(), self._streams("draws", *position), torch.no_grad():
            yield


def _check_count(count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"The number of draws must be a positive integer, not {count!r}.")


def _chosen(wanted: Sequence[str] | None, known: list[str]) -> list[str]:
    if wanted is None:
        return known
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := set(wanted) - set(known):
        raise ValueError(
            f"There is no such site as {min(unknown)!r}; the first few are {known[:10]}."
        )
    return wanted
