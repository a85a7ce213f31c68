"""What ``fit`` returns."""

from __future__ import annotations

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
from pyro_devguide.fitting.diagnostics import Diagnosis
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.model.survey import LATENT
from pyro_devguide.posterior import tables
from pyro_devguide.posterior.draws import Sampler

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


class FitResult:
    """A fitted posterior.

    Attributes:
        guide: the trained guide.
        losses: each step's loss, on the CPU; NaN where the step was skipped.
        steps: the number of steps taken.
        backend: what ran the last of them: "native", "inductor", "cuda-graph", "replay" or "eager".
        converged: whether the guide had stopped changing.
        interrupted: whether Ctrl-C or a callback ended the fit.
        elbo: an estimate of the final ELBO, a lower bound on the log evidence.
        pareto_k: the tail shape of the importance weights. Below 0.7 the guide covers the
            posterior near it. NaN if it could not be computed.
        problems: why the fit is not reliable, and what to try.

    Examples:
        >>> result = dg.fit(model, y)
        >>> result.draws(100)["mean"].shape, result.predictive(100)["y"].shape
        (torch.Size([100]), torch.Size([100, 3]))
    """

    def __init__(
        self,
        run: Run,
        state: dict[str, Any],
        sampler: Sampler,
        diagnosis: Diagnosis,
        refit: Callable[..., FitResult],
    ) -> None:
        self.guide = run.trainer.guide
        self.losses: Tensor = run.losses()
        self.steps: int = run.step
        self.backend: str | None = run.backend
        self.converged: bool = run.schedule.converged
        self.interrupted: bool = run.stopped
        self.elbo, self.pareto_k, self.problems = diagnosis
        self._state, self._sampler, self._refit = state, sampler, refit
        self._streams, self._calls = run.streams, itertools.count()
        self._store = pyro.get_param_store().get_state()

    @property
    def reliable(self) -> bool:
        """Whether the fit converged and passed every check against the posterior."""
        return not self.problems

    def __repr__(self) -> str:
        guide = getattr(self.guide, "__name__", type(self.guide).__name__)
        return (
            f"FitResult(guide={guide}, steps={self.steps}, elbo={self.elbo:.6g}, "
            f"converged={self.converged}, pareto_k={self.pareto_k:.2f}, reliable={self.reliable})"
        )

    def draws(
        self, count: int = 1000, *, sites: Sequence[str] | None = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Draw the latent and deterministic sites, each with shape ``(count, *site shape)``.

        Each call gives new draws, in a sequence set by the fit's seed, unless ``seed`` is given.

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

        It uses 4,000 draws, or fewer for a very large model. See ``to_datatree`` for the labels.
        """
        survey = self._sampler.data.survey
        draws = draws if draws is not None else min(4000, max(200, 2**25 // self._sampler.elements))
        values = self.draws(draws, sites=sites, seed=0)
        return tables.summarise(tables.dataset(values, survey.sites, coords, dims), quantiles)

    def to_datatree(
        self,
        draws: int = 1000,
        *,
        predictive: bool = True,
        coords: tables.Labels | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> xr.DataTree:
        """The posterior in ArviZ's layout, with plates as dimensions.

        Sites ``x_0``, ``x_1``, ... become one variable ``x`` with the dimension ``x_index``.

        Args:
            predictive: whether to add ``posterior_predictive`` and ``observed_data``.
            coords: labels, by the name of a plate or other dimension.
            dims: by site, names for the dimensions that are not plates.
        """
        import xarray as xr

        survey = self._sampler.data.survey
        observed = self._sampler.data.reported("observed") if predictive else []
        values, groups = self.draws(draws, seed=0), {}
        if observed:
            with self._drawing(draws, 1):
                replicates = self._sampler.replicates(draws, observed, values)
                observations = self._sampler.observations(observed)
            groups["posterior_predictive"] = tables.dataset(replicates, survey.sites, coords, dims)
            groups["observed_data"] = tables.dataset(
                observations, survey.sites, coords, dims, False
            )
        posterior = tables.dataset(values, survey.sites, coords, dims)
        posterior.attrs.update(
            inference_library="pyro_devguide",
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
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"The number of draws must be a positive integer, not {count!r}.")
        position = ("call", next(self._calls)) if seed is None else ("seed", seed)
        with self._own_parameters(), self._streams("draws", *position), torch.no_grad():
            yield


def _chosen(wanted: Sequence[str] | None, known: list[str]) -> list[str]:
    if wanted is None:
        return known
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := set(wanted) - set(known):
        raise ValueError(
            f"There is no such site as {min(unknown)!r}; the first few are {known[:10]}."
        )
    return wanted
