"""What ``fit`` returns."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Never

import torch
from torch import Tensor

from pyro_devguide.calls import refuse_keywords
from pyro_devguide.capture.record import frames
from pyro_devguide.errors import FitWarning, listed
from pyro_devguide.fitting import export, notebook, plots
from pyro_devguide.fitting.as_fitted import ChangedError
from pyro_devguide.fitting.fitted import Fitted, check_count, chosen
from pyro_devguide.fitting.loop import checkpoint
from pyro_devguide.fitting.loop.run import Run
from pyro_devguide.fitting.refine import Posterior
from pyro_devguide.fitting.validation.loo import MAX_REFITS, Loo
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.posterior.labels import copied_labels, plain_labels
from pyro_devguide.posterior.likelihood import Likelihood
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.posterior.tables import Labels
from pyro_devguide.prediction.prediction import Query
from pyro_devguide.threads import exclusively

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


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

    def __init__(
        self,
        run: Run,
        posterior: Posterior,
        fitted: Fitted,
        coords: Labels,
        go_on: Callable[..., FitResult],
    ) -> None:
        self.guide = run.trainer.guide
        self.losses: Tensor = run.losses()
        self.steps: int = run.step
        self.backend: str | None = run.backend
        self.converged: bool = posterior.converged
        self.interrupted: bool = run.stopped
        self.elbo, self.pareto_k = posterior.elbo, posterior.pareto_k
        self.problems = posterior.problems
        self.divergences, self.dropped_divergences = posterior[-2:]
        self.density_dtype: torch.dtype = run.trainer.data.survey.dtype
        self._fitted, self._sampler, self._go_on = fitted, fitted.sampler, go_on
        self._coords = coords
        self._state = run.state_dict(fitted.as_fitted.fingerprint) | {
            "coords": plain_labels(coords)
        }

    @property
    def method(self) -> str:
        return "mcmc" if isinstance(self._sampler, ChainSampler) else "variational"

    @property
    def reliable(self) -> bool:
        """Whether the fit converged and passed every check against the posterior."""
        return not self.problems

    def __repr__(self) -> str:
        guide = _name(self.guide)
        precision = ", density_dtype=float64" if self._sampler.data.promotion else ""
        return (
            f"FitResult(method={self.method}, guide={guide}, steps={self.steps}, "
            f"elbo={self.elbo:.6g}, converged={self.converged}, pareto_k={self.pareto_k:.2f}, "
            f"reliable={self.reliable}{precision})"
        )

    def _repr_html_(self) -> str:
        facts = {"draws": self.method, "guide": _name(self.guide), "steps": f"{self.steps:,}"}
        facts |= {"ELBO": f"{self.elbo:.6g}", "computed in": _name(self.density_dtype)}
        is_sampled, summary = self.method == "mcmc", None
        facts |= (
            {"divergences": str(self.divergences)}
            if is_sampled
            else {"Pareto k": f"{self.pareto_k:.2f}"}
        )
        if self._sampler.data.survey.size(*LATENT) <= notebook.MOST_VALUES:
            with suppress(ChangedError):
                summary = self.summary(sites=self._sampler.data.reported(*LATENT))
        return notebook.page(self.problems, facts, summary)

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
        names = chosen(sites, self._sampler.data.reported(*LATENT, "deterministic"))
        with self._fitted.drawing(count, seed, self._sampler.runs_model(names)):
            return self._sampler.draws(count, names)

    def predictive(
        self,
        count: int = 1000,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        coords: Labels | None = None,
        sites: Sequence[str] | None = None,
        keep: Sequence[str] = (),
        redraw: Sequence[str] = (),
        seed: int | None = None,
        **unexpected: Never,
    ) -> dict[str, Tensor]:
        """Draw the observed sites from the posterior predictive distribution.

        With no arguments for the model, this replicates the fitted data. With new ones, an
        observation may be ``None``; one that is given is replicated, but passed on as it is.
        Latent entries that stand for units of the fit keep their posterior, and new ones are drawn
        given the values passed for them. The manual's page on predicting has the rule.

        Args:
            count: How many draws to make.
            *args: New arguments for the model.
            kwargs: New keyword arguments.
            coords: Labels of the new entries, to be matched with those that `fit` was given.
            sites: The sites to return. By default, all but the fit's latent ones.
            keep: Latent sites to keep wherever the fit had them, and observed ones not to draw.
            redraw: Latent sites whose entries are all new, and observed ones to pass on as drawn.
            seed: Makes the draws repeatable.

        Returns:
            Draws by site, each of shape ``(count, *site shape)``.
        """
        refuse_keywords(self.predictive, unexpected)
        fitted, sampler, data = self._fitted, self._sampler, self._sampler.data
        drawn = data.survey.names(*LATENT, "observed")
        keep, redraw = chosen(keep, drawn), chosen(redraw, drawn)
        if both := set(keep) & set(redraw):
            raise ValueError(f"Site {min(both)!r} is in both keep and redraw.")
        labels = self._state["coords"], plain_labels(copied_labels(coords))
        if unmatched := labels[1].keys() - labels[0].keys():
            raise ValueError(
                f"The fit has no labels for {listed(sorted(unmatched))}. Pass coords= to fit."
            )
        if not (args or kwargs or coords):
            fitted.check_rows("pass predictive() the model's arguments")
            names = chosen(sites, data.survey.names("observed"))
            with fitted.drawing(count, seed):
                kept = [name for name in data.reported(*LATENT) if name not in redraw]
                return sampler.replicates(count, names, sampler.draws(count, kept), keep)
        call = (args, kwargs or {}) if args or kwargs else data.call
        with fitted.predicting(Query(call, keep, redraw, labels), count, seed) as prediction:
            names = (
                prediction.responses()
                if sites is None
                else chosen(sites, [*prediction.survey.sites])
            )
            found = prediction.draw(count, names)
        remedy = (
            "If they are the fit's units, name the site in keep=, or give coords= to fit and to "
            "predictive. If they are new, name it in redraw=."
        )
        _warn(prediction.notes(remedy))
        return found

    def log_likelihood(
        self, count: int = 1000, *, sites: Sequence[str] | None = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Each observation's log density under ``count`` draws: ``(count, *rows)`` by site.

        A factor in a plate is added to the plate's first observed site, and enumerated sites are
        summed out. Scales are left out, and a masked or imputed entry has 0. The arguments are
        those of `draws`.
        """
        with self._fitted.drawing(count, seed):
            observed = self._fitted.observations(sites, "it cannot score each row")
            found = Likelihood(self._sampler, observed).drawn(count)
        _warn(observed.caveats())
        return found

    def loo(
        self,
        draws: int | None = None,
        *,
        sites: Sequence[str] | None = None,
        max_refits: int = MAX_REFITS,
        progress: bool | None = None,
    ) -> Loo:
        """Estimate how well each observation would be predicted, had the fit not seen it.

        A `FitWarning` names the observations for which the estimate is in doubt.

        Args:
            draws: How many to use: by default 4,000, or down to 1,000 for many rows.
            sites: The observed sites and factors to predict. By default, all.
            max_refits: If importance sampling fails for no more observations than this, the model
                is fitted again without each of them.
            progress: Whether to show a bar. By default, only on a terminal.
        """
        check_count("max_refits", max_refits, 0)
        loo, notes = self._fitted.loo(draws, sites, max_refits, self.reliable, progress)
        _warn(notes)
        return loo

    def kfold(
        self,
        k: int = 10,
        groups: Any = None,
        *,
        draws: int | None = None,
        sites: Sequence[str] | None = None,
        progress: bool | None = None,
    ) -> Loo:
        """Like `loo`, by ``k`` fits that each leave out a share of the observations.

        Args:
            k: How many folds to make. There are no more than there are observations or groups.
            groups: A label for each observation, or for each entry of their first dimension. Those
                with one label are left out together, so the estimate is that for a new group.
        """
        check_count("k", k, 2)
        with self._fitted.validating(sites, draws, progress) as validator:
            found = validator.kfold(k, groups)
        _warn(validator.notes)
        return found

    def summary(
        self,
        draws: int | None = None,
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
        sites: Sequence[str] | None = None,
        coords: Labels | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> pd.DataFrame:
        """A table with the mean, sd and quantiles of each scalar in the posterior.

        It uses 4,000 draws, or fewer for a site of over 8,000 values. After sampling it uses all
        the chains' draws, and adds ``ess_bulk``, ``ess_tail`` and ``r_hat``. Constant entries, such
        as the zeros of a Cholesky factor, are left out. See ``to_datatree`` for the labels.
        """
        names = chosen(sites, self._sampler.data.reported(*LATENT, "deterministic"))
        labels = {**self._coords, **(coords or {})}
        with self._fitted.drawing(draws, 0, self._sampler.runs_model(names)):
            return export.summary(self._sampler, names, draws, quantiles, labels, dims)

    def to_datatree(
        self,
        draws: int | None = None,
        *,
        predictive: bool = True,
        log_likelihood: bool | None = None,
        prior: bool = False,
        coords: Labels | None = None,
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
            coords: labels besides the fit's, by the name of a plate or other dimension. They may be
                dates, or have several levels.
            dims: by site, names for the dimensions that are not plates.
        """
        scored = predictive if log_likelihood is None else log_likelihood
        labels = {**self._coords, **(coords or {})}
        with self._fitted.drawing(draws, 0):
            tree = export.tree(self._sampler, draws, predictive, scored, prior, labels, dims)
        tree["posterior"].attrs.update(
            inference_library="pyro_devguide",
            method=self.method,
            steps=self.steps,
            elbo=self.elbo,
            pareto_k=self.pareto_k,
            density_dtype=_name(self.density_dtype),
            dropped_divergences=self.dropped_divergences,
            converged=int(self.converged),  # netCDF has no booleans.
            reliable=int(self.reliable),
        )
        return tree

    def plot_loss(self, ax: Axes | None = None) -> Axes:
        """Plot the losses, on ``ax`` or on a new figure."""
        return plots.plot_loss(self.losses, ax)

    def plot_posterior(
        self, sites: Sequence[str] | None = None, *, tree: Any = None, ax: Any = None
    ) -> Figure:
        """Plot each site's draws or intervals.

        Args:
            sites: The sites to plot. By default, up to 24.
            tree: Draws from `to_datatree`, in place of new ones. Its prior, if any, is grey.
            ax: Axes to draw on, one for each site. By default there is a new figure.
        """
        tree = self.to_datatree(predictive=False) if tree is None else tree
        return plots.plot_posterior(tree, sites, ax)

    def plot_predictive(
        self, sites: Sequence[str] | None = None, *, tree: Any = None, ax: Any = None
    ) -> Figure:
        """Plot the data, in black, among their replicates. See `plot_posterior` for the options."""
        tree = self.to_datatree(400, log_likelihood=False) if tree is None else tree
        return plots.plot_predictive(tree, sites, ax)

    def plot_ranks(
        self, sites: Sequence[str] | None = None, *, tree: Any = None, ax: Any = None
    ) -> Figure:
        """Plot where each chain's draws rank among all. See `plot_posterior` for the options."""
        if self.method != "mcmc":
            remedy = " Fit with refine=True to have some." * self._fitted.can_sample
            raise ValueError(f"Rank plots compare chains, and these draws are a guide's.{remedy}")
        tree = self.to_datatree(predictive=False) if tree is None else tree
        return plots.plot_ranks(tree, sites, ax)

    def resume(
        self, *, steps: int | None = None, max_steps: int | None = None, **options: Any
    ) -> FitResult:
        """Train on: for exactly ``steps`` more, or until converged, within ``max_steps`` more.

        ``options`` are `fit`'s. With ``draws``, chains sample on until there are so many in all.
        """
        fitted = self._fitted
        with exclusively():
            with fitted.parameters.values():
                changed = [change.name for change in fitted.as_fitted.material_changes()]
            if changed and fitted.as_fitted.fingerprint:  # With none, each run changes something.
                raise ChangedError(
                    f"{listed(changed)} changed after the fit. To go on with the old model and "
                    "data, undo the change. To fit the new ones, call fit(..., resume=result)."
                )
            with fitted.parameters.store():
                later = self._go_on(self._state, steps, max_steps, **options)
        untrained = fitted.refitter.untrained
        later._fitted.refitter = dataclasses.replace(later._fitted.refitter, untrained=untrained)
        return later

    def state_dict(self) -> dict[str, Any]:
        """What ``fit(resume=...)`` takes: CPU tensors and plain Python, with a version."""
        return checkpoint.copied(self._state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to a file that loads with ``weights_only=True``."""
        checkpoint.save(self._state, path)


def _name(thing: Any) -> str:
    if isinstance(thing, torch.dtype):
        return str(thing).removeprefix("torch.")
    return getattr(thing, "__name__", type(thing).__name__)


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, FitWarning, stacklevel=frames.user_level())
