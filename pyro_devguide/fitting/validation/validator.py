"""Cross-validation of one fit: by importance sampling where that works, and else by refitting."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.errors import listed
from pyro_devguide.fitting.validation import importance
from pyro_devguide.fitting.validation.loo import Loo, Scored
from pyro_devguide.fitting.validation.refits import Refitter
from pyro_devguide.mcmc.mixing import Mixing
from pyro_devguide.model.arguments import arrays_in, is_sparse, numbers_of
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.likelihood import Likelihood
from pyro_devguide.posterior.observations import Observations
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.progress import bar

_FEWEST_DRAWS, _MOST_DRAWS = 1000, 4000
_ALIKE = 32  # Draws, where nothing is drawn.
_VALUES = 2**23  # Log-likelihoods. Where there are more rows, each sways the fit less.


class Validator:
    """Estimates for some observations of a fit. ``notes`` gathers what its user should know."""

    def __init__(
        self,
        sampler: Sampler,
        observed: Observations,
        refitter: Refitter,
        draws: int | None,
        progress: bool | None,
    ) -> None:
        self.sampler, self.refitter, self.progress = sampler, refitter, progress
        self.observed = observed
        self.notes = self.observed.caveats()
        if not len(self.observed):
            problem = "The model has no observation to leave out, or all are masked."
            raise ValueError(" ".join([problem, *self.notes]))
        size = sum(site.rows.numel() for site in self.observed.sites.values())
        self.draws = draws or min(max(_VALUES // size, _FEWEST_DRAWS), _MOST_DRAWS)
        if not (draws or sampler.data.survey.names("continuous", "discrete")):
            self.draws = _ALIKE

    def loo(self, reliable: bool, max_refits: int) -> Loo:
        found, limit = importance.leave_one_out(self._batches(), reliable, self._efficiency())
        loo = self._estimate(found["left_out"], found["seen"], found["k"], limit)
        high = loo.doubtful.nonzero()[:, 0]
        if not 0 < len(high) <= max_refits or len(self.observed) == 1 or self.refitter.obstacle:
            return loo
        folds = torch.full_like(loo.doubtful, -1, dtype=torch.int64)
        return self._refitted(loo, folds.index_put((high,), high))

    def kfold(self, count: int, groups: Any) -> Loo:
        if obstacle := self.refitter.obstacle:
            raise ValueError(f"kfold() cannot refit: {obstacle}.")
        codes = self._codes(groups)
        if (distinct := int(codes.max()) + 1) < 2:
            raise ValueError("kfold() needs at least two observations, in two or more groups.")
        # The same for every fit, so that their errors cancel in a comparison.
        shuffled = torch.from_numpy(np.random.default_rng(0).permutation(distinct))
        seen = importance.mean_density(self._batches())
        loo = self._estimate(seen, seen, torch.full_like(seen, math.nan), math.nan)
        return self._refitted(loo, shuffled[codes] % count)

    def scored(self) -> Scored:
        data, observed = self.sampler.data, self.observed
        sites = [data.structure.sites[name] for name in observed.sites]
        sources = frozenset[str]().union(*(site.given or site.parents for site in sites))
        digests = set()
        for name, array in arrays_in(data.user_model, data.call).items():
            if data.structure.arguments[name].family in sources and not is_sparse(array):
                with suppress(TypeError, ValueError):  # It holds no numbers.
                    values = numbers_of(array).astype(np.float32)
                    digests.add(hashlib.sha256(values.tobytes()).digest())
        unscored = (name for name in observed.unscored if data.structure.sites[name].follows_data)
        return Scored(*observed.values(), frozenset(digests), tuple(unscored))

    def _batches(self) -> importance.Batches:
        with bar(self.progress, "score", " draws", total=self.draws, delay=2) as shown:
            for table, log_weights in Likelihood(self.sampler, self.observed).weighted(self.draws):
                yield table, log_weights
                shown.update(len(table))

    def _efficiency(self) -> float:
        """The effective sample size for each draw, on average over some latent values."""
        if not isinstance(sampler := self.sampler, ChainSampler):
            return 1.0
        rows = sampler.rows(self.draws)
        some = list(sampler.at(rows, list(sampler.values)[:8]).values())
        draws = torch.cat([each.reshape(len(rows), -1)[:, :4].cpu().double() for each in some], 1)
        sizes = Mixing.of(draws.view(sampler.chains, -1, draws.shape[1]).numpy()).ess_bulk
        return float(np.nan_to_num(sizes / len(rows), nan=1.0).clip(0.01, 1).mean())

    def _estimate(self, terms: Tensor, seen: Tensor, pareto_k: Tensor, limit: float) -> Loo:
        none = torch.zeros_like(terms, dtype=torch.bool)
        rows, in_sample = self.observed.rows, float(seen.sum())
        return Loo(limit, pareto_k, terms, none, rows, in_sample, self.scored())

    def _refitted(self, loo: Loo, folds: Tensor) -> Loo:
        """Replace the terms of each fold that is not negative."""
        terms, troubled = loo.pointwise.clone(), list[str]()
        numbers = folds[folds >= 0].unique().tolist()
        for fold in bar(self.progress, "refit", " fits", iterable=numbers):
            chosen = folds == fold
            terms[chosen], problems = self.refitter.predict(self.observed, chosen, self.draws)
            troubled += problems[:1]
        if troubled:
            self.notes.append(
                f"{len(troubled)} of {len(numbers)} refits did not pass their checks. {troubled[0]}"
            )
        return dataclasses.replace(loo, pointwise=terms, refitted=folds >= 0)

    def _codes(self, groups: Any) -> Tensor:
        """For each observation, the number of its group."""
        observed = self.observed
        if groups is None:  # In the order in which `compare` pairs them.
            return (observed.values()[1] == 0).argsort(stable=True).argsort()
        labels = numbers_of(groups)
        codes = torch.from_numpy(np.unique(labels, return_inverse=True)[1].reshape(labels.shape))
        shapes = {name: observed.sites[name].rows for name in observed.groups}
        # A label for each subject is meant for the first dimension, not the last.
        if all(rows[: codes.dim()] == codes.shape for rows in shapes.values()) and codes.dim():
            spread = {
                n: codes.view(-1, 1).expand(-1, s[codes.dim() :].numel()) for n, s in shapes.items()
            }
            codes = observed.gathered({name: each[None] for name, each in spread.items()})[0]
        elif codes.shape != (len(observed),):
            raise ValueError(
                f"groups has the shape {tuple(codes.shape)}, but needs a label for each of the "
                f"{len(observed):,} observations of {listed(shapes)}, or for each entry of their "
                "first dimension."
            )
        return codes.unique(return_inverse=True)[1]
