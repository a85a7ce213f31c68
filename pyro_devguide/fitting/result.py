"""What ``fit`` returns."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting import export, plots
from pyro_devguide.fitting.as_fitted import AsFitted, ChangedError
from pyro_devguide.fitting.checks.sites import listed
from pyro_devguide.fitting.loo import Loo, leave_one_out
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.ownership import Snapshot
from pyro_devguide.fitting.refine import Posterior
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.posterior import tables
from pyro_devguide.posterior.likelihood import Likelihood
from pyro_devguide.posterior.observations import observations
from pyro_devguide.posterior.prediction import Prediction
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.threads import exclusively

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


class FitResult:
    """A fitted posterior. It is a value: later fits and changes leave it alone. It can be pickled.

    Attributes:
        method: where the draws come from: "variational" for the guide, or "mcmc" for chains.
        guide: the trained guide.
        losses: each step's loss, on the CPU; NaN where the step was skipped.
        steps: the number of steps taken.
        backend: what ran the last of them: "native", "inductor", "cuda-graph", "replay" or "eager".
        converged: whether the guide had stopped changing or, after sampling, the chains had mixed.
        interrupted: whether Ctrl-C or a callback ended the fit.
        elbo: an estimate of the final ELBO, a lower bound on the log evidence.
        pareto_k: the tail shape of the guide's importance weights, as measured. Below 0.7 it
            covers the posterior near it. NaN if it could not be computed.
        divergences: how many of the chains' draws diverged.
        dropped_divergences: how many did among draws that were thrown away, to tune again.
        density_dtype: the dtype in which the model was computed. It is float64 for float32 data
            where rounding would have changed the answer.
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
        self.elbo, self.pareto_k, self.problems = (
            posterior.elbo,
            posterior.pareto_k,
            posterior.problems,
        )
        self.divergences, self.dropped_divergences = posterior[-2:]
        self.density_dtype: torch.dtype = run.trainer.data.survey.dtype
        self._sampler, self._refit = posterior.sampler, refit
        self._streams, self._calls = run.streams, 0
        self._parameters = Snapshot(run.trainer.tensors())
        self._as_fitted = AsFitted(self._sampler, run.fingerprint)
        self._state = run.state_dict(self._as_fitted.fingerprint)
        self._noted: set[str] = set()  # Sites of which a prediction has warned.

    @property
    def method(self) -> str:
        return "mcmc" if isinstance(self._sampler, ChainSampler) else "variational"

    @property
    def reliable(self) -> bool:
        """Whether the fit converged and passed every check against the posterior."""
        return not self.problems

    def __repr__(self) -> str:
        guide = getattr(self.guide, "__name__", type(self.guide).__name__)
        precision = ", density_dtype=float64" if self._sampler.data.promotion else ""
        return (
            f"FitResult(method={self.method}, guide={guide}, steps={self.steps}, "
            f"elbo={self.elbo:.6g}, converged={self.converged}, pareto_k={self.pareto_k:.2f}, "
            f"reliable={self.reliable}{precision})"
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
        with self._drawing(count, seed, self._sampler.runs_model(names)):
            return self._sampler.draws(count, names)

    def predictive(
        self,
        count: int = 1000,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        sites: Sequence[str] | None = None,
        keep: Sequence[str] = (),
        redraw: Sequence[str] = (),
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """Draw the observed sites from the posterior predictive distribution.

        With no arguments for the model, this replicates the fitted data. With new ones, an
        observation may be ``None``; one that is given is replicated, but passed on as it is. An
        entry of a latent site keeps its posterior if the fit had its position, and the arguments
        along its plate are unchanged there. Other entries come from the prior.

        Args:
            count: How many draws to make.
            *args: New arguments for the model.
            kwargs: New keyword arguments.
            sites: The sites to return. By default, all but the fit's latent ones.
            keep: Latent sites to keep wherever the fit had them, and observed ones not to draw.
            redraw: Latent sites to draw from their prior, and observed ones to pass on as drawn.
            seed: Makes the draws repeatable.

        Returns:
            Draws by site, each of shape ``(count, *site shape)``.
        """
        sampler, data = self._sampler, self._sampler.data
        drawn = data.survey.names(*LATENT, "observed")
        keep, redraw = _chosen(keep, drawn), _chosen(redraw, drawn)
        if both := set(keep) & set(redraw):
            raise ValueError(f"Site {min(both)!r} is in both keep and redraw.")
        with self._drawing(count, seed):
            if not (args or kwargs):
                names = self._observed(sites, "pass predictive() the model's arguments")
                kept = [name for name in data.reported(*LATENT) if name not in redraw]
                return sampler.replicates(count, names, sampler.draws(count, kept), keep)
            prediction = Prediction(sampler, (args, kwargs or {}), keep, redraw)
            known, fitted = list(prediction.survey.sites), set(data.survey.names(*LATENT, "factor"))
            names = (
                [n for n in known if n not in fitted] if sites is None else _chosen(sites, known)
            )
            found = prediction.draw(count, names)
        if unsaid := [name for name in prediction.by_position if name not in self._noted]:
            self._noted.update(unsaid)
            warnings.warn(
                f"Entries of {listed(unsaid)} keep their posterior by position alone, as no "
                "argument runs along them. If they stand for something new, name the site in "
                "redraw=; if not, in keep=.",
                FitWarning,
                stacklevel=2,
            )
        return found

    def log_likelihood(
        self, count: int = 1000, *, sites: Sequence[str] | None = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Each observation's log density under ``count`` draws: ``(count, *batch shape)`` by site.

        Scales are left out, and a masked observation has 0. The arguments are those of `draws`.
        """
        names = self._observed(sites, "it cannot score each row")
        with self._drawing(count, seed):
            return Likelihood(self._sampler, names).drawn(count)

    def loo(self, draws: int | None = None, *, sites: Sequence[str] | None = None) -> Loo:
        """Estimate how well each observation would be predicted, had the fit not seen it.

        A `FitWarning` names the observations for which the estimate is in doubt.

        Args:
            draws: How many to use: by default 4,000, or down to 1,000 for very many rows.
            sites: The observed sites to predict. By default, all.
        """
        names, data = self._observed(sites, "it cannot leave out each row"), self._sampler.data
        if not names:
            raise ValueError("The model has no observed site to leave out.")
        with self._drawing(draws or 1, 0):
            two = self._sampler.draws(2, data.survey.names("continuous")[:1]).values()
            if self.method == "variational" and any(each[0].equal(each[1]) for each in two):
                raise ValueError("A point estimate has no loo(). Fit with a guide that has spread.")
            observed = observations(data, names)
            size = sum(each.seen.numel() for each in observed.values())
            count = draws if draws is not None else min(max(2**27 // max(size, 1), 1000), 4000)
            _check_count(count)
            batches = Likelihood(self._sampler, names).weighted(count)
            loo = leave_one_out(batches, observed, self.reliable)
        if doubt := loo.doubt(self.method):
            warnings.warn(doubt, FitWarning, stacklevel=2)
        return loo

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

        It uses 4,000 draws, or fewer for a site of over 8,000 values. After sampling it uses all
        the chains' draws, and adds ``ess_bulk``, ``ess_tail`` and ``r_hat``. See ``to_datatree``
        for the labels.
        """
        names = _chosen(sites, self._sampler.data.reported(*LATENT, "deterministic"))
        with self._drawing(1 if draws is None else draws, 0, self._sampler.runs_model(names)):
            return export.summary(self._sampler, names, draws, quantiles, coords, dims)

    def to_datatree(
        self,
        draws: int | None = None,
        *,
        predictive: bool = True,
        log_likelihood: bool | None = None,
        prior: bool = False,
        coords: tables.Labels | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> xr.DataTree:
        """The posterior in ArviZ's layout, with plates as dimensions.

        Sites ``x_0``, ``x_1``, ... become one variable ``x`` with the dimension ``x_index``.

        Args:
            draws: how many in all. By default 1,000 from a guide, and all that chains have. Chains
                are thinned evenly, and come with ``sample_stats``.
            predictive: whether to add ``posterior_predictive`` and ``observed_data``.
            log_likelihood: whether to add that group. By default, as ``predictive``.
            prior: whether to add ``prior`` and, with ``predictive``, ``prior_predictive``.
            coords: labels, by the name of a plate or other dimension. They may be dates, or have
                several levels.
            dims: by site, names for the dimensions that are not plates.
        """
        scored = predictive if log_likelihood is None else log_likelihood
        with self._drawing(1 if draws is None else draws, 0):
            tree = export.tree(self._sampler, draws, predictive, scored, prior, coords, dims)
        tree["posterior"].attrs.update(
            inference_library="pyro_devguide",
            method=self.method,
            steps=self.steps,
            elbo=self.elbo,
            pareto_k=self.pareto_k,
            density_dtype=str(self.density_dtype).removeprefix("torch."),
            dropped_divergences=self.dropped_divergences,
            converged=int(self.converged),  # netCDF has no booleans.
            reliable=int(self.reliable),
        )
        return tree

    def plot_loss(self, ax: Axes | None = None) -> Axes:
        """Plot the losses, on ``ax`` or on a new figure."""
        return plots.plot_loss(self.losses, ax)

    def resume(
        self, *, steps: int | None = None, max_steps: int | None = None, **options: Any
    ) -> FitResult:
        """Train on: for exactly ``steps`` more, or until converged, within ``max_steps`` more."""
        with exclusively():
            with self._parameters.values():
                changed = [change.name for change in self._as_fitted.material_changes()]
            if changed and self._as_fitted.fingerprint:  # With none, each run changes something.
                raise ChangedError(
                    f"{listed(changed)} changed after the fit. To go on with the old model and "
                    "data, undo the change. To fit the new ones, call fit(..., resume=result)."
                )
            with self._parameters.store():
                return self._refit(self._state, steps, max_steps, **options)

    def state_dict(self) -> dict[str, Any]:
        """What ``fit(resume=...)`` takes: CPU tensors and plain Python, with a version."""
        return checkpoint.copied(self._state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a file that loads with ``weights_only=True``."""
        checkpoint.save(self._state, path)

    def _observed(self, sites: Sequence[str] | None, consequence: str) -> list[str]:
        data = self._sampler.data
        if data.reported("observed") != data.survey.names("observed"):
            raise ValueError(f"The fit saw only batches, so {consequence}.")
        return _chosen(sites, data.survey.names("observed"))

    def _observed_values(self, sites: Sequence[str] | None) -> dict[str, Tensor]:
        """The values that `loo` predicts, each site's as a vector."""
        names = self._observed(sites, "it cannot leave out each row")
        with self._drawing(1, 0):
            found = observations(self._sampler.data, names)
        return {name: each.vector() for name, each in found.items()}

    @contextmanager
    def _drawing(self, count: int, seed: int | None, runs_model: bool = True) -> Iterator[None]:
        _check_count(count)
        with exclusively(), self._parameters.values(), torch.no_grad():
            position = ("call", self._calls) if seed is None else ("seed", seed)
            self._calls += seed is None
            changes = self._as_fitted.material_changes() if runs_model else []
            with self._as_fitted(changes), self._streams("draws", *position):
                yield


def _check_count(count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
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
