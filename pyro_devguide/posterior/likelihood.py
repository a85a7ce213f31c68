"""The log density of each observation under each posterior draw, a batch of draws at a time.

Enumerated sites are summed out. A row's term is then p(y) / p(y without that row), given the draw.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.model.handlers import Collect, Hold, Values, full_plates
from pyro_devguide.model.terms import Entries
from pyro_devguide.model.vectorized import Vectorized, chunks, voided
from pyro_devguide.placement import placed_pair
from pyro_devguide.placement.promotion import has_float64
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.enumeration import Factor, default_elbo, marginals
from pyro_devguide.posterior.leaving_out import WHOLE
from pyro_devguide.posterior.observations import Observations
from pyro_devguide.posterior.stored import ChainSampler

_DEEPEST = 500.0  # Nats below a row's best class. Further down, its probability would underflow.

_Label = tuple[str, bool, tuple[int, ...], tuple[Hashable, ...]]
"""A site, whether these are the terms that count as its rows', and their variables and plates."""


class Likelihood:
    """Scores some observations over all their rows: unscaled, and 0 where they do not count.

    Args:
        unseen: By site, the rows that the sampler's fit left out. Only their scores then mean
            anything.
    """

    def __init__(
        self, sampler: Sampler, observed: Observations, unseen: Mapping[str, Tensor] | None = None
    ) -> None:
        self.sampler, self.data, self.observed, self.unseen = (
            sampler,
            sampler.data,
            observed,
            unseen,
        )
        self._elements = sampler.elements * self.data.part_count
        self._latent = self.data.survey.names("continuous", "discrete")
        self._labels: list[_Label] = []

    def drawn(self, count: int, given: Values | None = None) -> Values:
        """For ``count`` draws of the latent sites, ``given`` or new: ``(count, *rows)`` by site.

        A factor that shares its rows with observed sites is added to the first of them.
        """
        found, start = Values(), 0
        for size in chunks(count, self._elements):
            if given is None:
                some = self.sampler.draws(size, self._latent)
            else:
                some = {name: given[name][start : start + size] for name in self._latent}
            scores = self._score(some, size)
            for first, *others in self.observed.groups.values():
                for name in filter(self.observed.is_factor, others):
                    scores[first] = scores[first] + scores.pop(name).view_as(scores[first])
            for name, value in scores.items():
                if not start:
                    found[name] = self.data.demoted(value[:0]).new_empty(count, *value.shape[1:])
                found[name][start : start + size] = value
            start += size
        return found

    def weighted(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of ``(draws, observations)``, with log weights that make them the posterior's."""
        for scores, log_weights in self._weighted_scores(count):
            totals = {
                key: sum((scores[name].view_as(scores[key]) for name in others), scores[key])
                for key, (_, *others) in self.observed.groups.items()
            }
            yield self.observed.gathered(totals), log_weights

    def _weighted_scores(self, count: int) -> Iterator[tuple[Values, Tensor]]:
        if isinstance(sampler := self.sampler, ChainSampler):
            for rows in sampler.rows(count).split(chunks(count, self._elements)[0]):
                scores = self._score(sampler.at(rows, self._latent), len(rows))
                yield scores, torch.zeros(len(rows), device="cpu")
            return
        weigh = Vectorized(self._weigh, independent=True, recordable=self.data.recordable)
        for size in chunks(count, self._elements):
            with full_plates():
                (log_weights, *terms), valid = weigh(size)
            yield self._scores(terms, valid), voided(log_weights, valid).cpu()

    def _weigh(self) -> list[Tensor]:
        """In one recording, which computes what the two runs of the model share only once."""
        data, (args, kwargs) = self.data, self.data.call
        with Collect() as found:
            elbo = default_elbo(data.survey)
            loss = elbo.differentiable_loss(data.model, self.sampler.guide, *args, **kwargs)
        return [-torch.as_tensor(loss), *self._run(*(found.values[n] for n in self._latent))]

    @cached_property
    def _scorer(self) -> Vectorized:
        return Vectorized(self._run, independent=True, recordable=self.data.recordable)

    def _run(self, *values: Tensor) -> list[Tensor]:
        survey, (args, kwargs) = self.data.survey, self.data.call
        held = dict(zip(self._latent, values, strict=True))
        enumerates = bool(survey.names("enumerated"))
        scoring = _Scoring(self.observed, enumerates)
        model = scoring(Hold(held)(placed_pair(self.data.model, self.sampler.guide)[0]))
        (poutine.enum(model, -1 - survey.plate_nesting) if enumerates else model)(*args, **kwargs)
        self._labels = list(scoring.terms)
        return list(scoring.terms.values())

    def _score(self, latent: Values, count: int) -> Values:
        with full_plates():
            return self._scores(*self._scorer(count, [latent[name] for name in self._latent]))

    def _scores(self, outputs: Sequence[Tensor], valid: Tensor) -> Values:
        own, others = {}, []
        for (name, is_own, *dims), values in zip(self._labels, outputs, strict=True):
            if is_own:
                own[name] = Factor(values, *dims)  # type: ignore[arg-type]
            else:
                others.append(Factor(values, *dims))  # type: ignore[arg-type]
        scores = {name: factor.values for name, factor in own.items()}
        if tied := {name: factor for name, factor in own.items() if factor.variables}:
            scores |= self._summed_out(tied, others)
        return {
            name: voided(scores[name], valid).reshape(len(valid), *site.rows)
            for name, site in self.observed.sites.items()
        }

    def _summed_out(self, own: Mapping[str, Factor], others: list[Factor]) -> Values:
        """Each site's term is given those after it in its row, so that they add up to the row's."""
        factors, groups = [each._replace(values=_widened(each.values)) for each in others], []
        for group in self.observed.groups.values():
            if names := [name for name in group if name in own]:
                variables = tuple(sorted({v for name in names for v in own[name].variables}))
                terms = [_floored(own[name], variables) for name in names]
                totals = torch.stack(torch.broadcast_tensors(*terms)).cumsum(0)
                seen = totals[-1]
                if (unseen := (self.unseen or {}).get(names[0])) is not None:
                    seen = seen.masked_fill(unseen.squeeze().to(seen.device), 0.0)
                factors.append(Factor(seen, variables, own[names[0]].plates))
                groups.append((names, totals, tuple(range(2, 2 + len(variables)))))
        scores, sign = Values(), -1 if self.unseen is None else 1
        posteriors = marginals(factors, range(len(others), len(factors)))
        for (names, totals, dims), posterior in zip(groups, posteriors, strict=True):
            means = sign * (posterior.log() + sign * totals).logsumexp(dims)
            steps = means.diff(dim=0, prepend=torch.zeros_like(means[:1]))
            scores |= {n: step.to(own[n].values) for n, step in zip(names, steps, strict=True)}
        return scores


def _widened(values: Tensor) -> Tensor:
    return (values if has_float64(values.device) else values.cpu()).double()


def _floored(factor: Factor, variables: tuple[int, ...]) -> Tensor:
    values = _widened(factor.over(variables))
    return values.maximum(values.amax(tuple(range(1, 1 + len(variables))), True) - _DEEPEST)


class _Scoring(Messenger):
    """Gathers the ``terms`` of the observations, and all that bear on enumerated sites."""

    def __init__(self, observed: Observations, enumerates: bool) -> None:
        super().__init__()
        self.observed, self.enumerates = observed, enumerates
        self.terms: dict[_Label, Tensor] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        site = self.observed.sites.get(msg["name"])
        if site is None and (not self.enumerates or site_is_subsample(msg)):
            return
        entries = Entries.of(msg | msg.get(WHOLE, {}))
        terms = entries.log_prob()
        if site is None or site.is_imputed:
            rest = terms if site is None else terms.masked_fill(site.counted, 0.0)
            self._keep(msg, False, rest, entries.summed, 0)
        if site is not None:
            own = terms.where(site.counted, 0.0) if site.is_imputed else terms
            split = len(site.rows) - (site.counted.dim() - entries.summed)
            self._keep(msg, True, own, entries.summed - split, split)

    def _keep(self, msg: Any, is_own: bool, terms: Tensor, summed: int, split: int) -> None:
        """Sum the last dimensions. ``split`` more are rows, though they lie in the site's event."""
        terms = terms.sum(tuple(range(-summed, 0))) if summed else terms
        dims = [dim + split for dim in range(-terms.dim(), 0) if terms.shape[dim] > 1]
        enumerated = _pyro.enumerated_dims(msg)
        variables = [enumerated[dim] for dim in dims if dim in enumerated]
        if not (is_own or variables):
            return
        frames = {frame.dim: frame.name for frame in msg["cond_indep_stack"]}
        plates = tuple(frames.get(dim, (msg["name"], dim)) for dim in dims[len(variables) :])
        order = sorted(range(len(variables)), key=variables.__getitem__)
        terms = terms.squeeze().permute([*order, *range(len(order), len(dims))])
        self.terms[msg["name"], is_own, tuple(sorted(variables)), plates] = terms
