"""The log density of each observation under each posterior draw, a batch of draws at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.infer.discrete import infer_discrete
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide.model.handlers import Collect, Hold, Values, full_plates
from pyro_devguide.model.kinds import LATENT
from pyro_devguide.placement import placed_pair
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.stored import ChainSampler
from pyro_devguide.posterior.vectorized import Vectorized, chunks, voided


class Likelihood:
    """Scores the observed sites ``names`` over all their rows: unscaled, and 0 where masked."""

    def __init__(self, sampler: Sampler, names: Sequence[str]) -> None:
        self.sampler, self.data, self.names = sampler, sampler.data, names
        self._elements = sampler.elements * self.data.part_count
        self._given: list[str] = []

    def drawn(self, count: int, given: Values | None = None) -> Values:
        """For ``count`` draws of the latent sites, ``given`` or new: ``(count, *batch shape)``."""
        names, found, start = self.data.survey.names(*LATENT), {}, 0
        for size in chunks(count, self._elements):
            if given is None:
                some = self.sampler.draws(size, names)
            else:
                some = {name: given[name][start : start + size] for name in names}
            for name, value in self._score(some, size).items():
                if not start:
                    found[name] = self.data.demoted(value[:0]).new_empty(count, *value.shape[1:])
                found[name][start : start + size] = value
            start += size
        return found

    def weighted(self, count: int) -> Iterator[tuple[Values, Tensor]]:
        """Batches of new draws, each with the log weights that make them the posterior's."""
        sampler, survey = self.sampler, self.data.survey
        if isinstance(sampler, ChainSampler):
            for rows in sampler.rows(count).split(chunks(count, self._elements)[0]):
                latent = sampler.at(rows, survey.names("continuous"))
                yield self._score(latent, len(rows)), torch.zeros(len(rows), device="cpu")
            return
        weigh = Vectorized(self._weigh, independent=True, recordable=self.data.recordable)
        for size in chunks(count, self._elements):
            with full_plates():
                (log_weights, *values), valid = weigh(size)
            latent = dict(zip(survey.names("continuous", "discrete"), values, strict=True))
            yield self._score(latent, size), voided(log_weights, valid).cpu()

    @cached_property
    def _scorer(self) -> Vectorized:
        return Vectorized(self._run, independent=True, recordable=self.data.recordable)

    def _score(self, latent: Values, count: int) -> Values:
        self._given = list(latent)
        with full_plates():
            scores, valid = self._scorer(count, list(latent.values()))
        return {name: voided(each, valid) for name, each in zip(self.names, scores, strict=True)}

    def _run(self, *values: Tensor) -> list[Tensor]:
        survey, (args, kwargs) = self.data.survey, self.data.call
        held = dict(zip(self._given, values, strict=True))
        model = Hold(held)(placed_pair(self.data.model, self.sampler.guide)[0])
        if any(name not in held for name in survey.names("enumerated")):
            model = infer_discrete(
                model, -1 - survey.plate_nesting, strict_enumeration_warning=False
            )
        with _Scoring(set(self.names)) as scoring:
            model(*args, **kwargs)
        return [scoring.values[name] for name in self.names]

    def _weigh(self) -> list[Tensor]:
        data, (args, kwargs) = self.data, self.data.call
        with Collect() as found:
            elbo = default_elbo(data.survey)
            loss = elbo.differentiable_loss(data.model, self.sampler.guide, *args, **kwargs)
        drawn = data.survey.names("continuous", "discrete")
        return [-torch.as_tensor(loss), *(found.values[name] for name in drawn)]


class _Scoring(Messenger):
    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self.names, self.values = names, dict[str, Tensor]()

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            log_prob = msg["fn"].log_prob(torch.as_tensor(msg["value"]))
            self.values[msg["name"]] = scale_and_mask(log_prob, mask=msg["mask"])
