"""The ELBO as a flat sum of costs."""

from __future__ import annotations

from typing import Any

import pyro.infer
import torch
from pyro import poutine
from pyro.distributions.util import is_identically_zero, scale_and_mask
from pyro.poutine.util import site_is_subsample
from pyro.util import check_model_guide_match


def _total(terms: list[torch.Tensor]) -> torch.Tensor:
    groups: dict[Any, list[torch.Tensor]] = {}
    for term in terms:
        groups.setdefault((term.device, term.dtype), []).append(term.sum())
    sums = [torch.stack(group).sum() for group in groups.values()] or [torch.zeros(())]
    return sum(sums[1:], sums[0])


def _sites(trace: Any) -> list[Any]:
    return [s for s in trace.nodes.values() if s["type"] == "sample" and not site_is_subsample(s)]


def _log_prob(site: Any) -> torch.Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


class SurrogateELBO(pyro.infer.ELBO):
    """Minus the ELBO, summed flat."""

    def __init__(
        self,
        *args: Any,
        estimator: str = "score_function",
        sticking_the_landing: bool = False,
        analytic_kl: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.sticking_the_landing = sticking_the_landing

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Any:
        messenger = poutine.unwrap(guide)
        if isinstance(messenger, poutine.messenger.Messenger):
            guide(*args, **kwargs)
            return messenger.get_traces()
        guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args, **kwargs)
        if pyro.infer.util.is_validation_enabled():
            check_model_guide_match(model_trace, guide_trace, self.max_plate_nesting)
        return model_trace, guide_trace

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Any:
        losses = []
        for model_trace, guide_trace in self._get_traces(model, guide, args, kwargs):
            log_q, scores = [], []
            for site in _sites(guide_trace):
                parts = site["fn"].score_parts(site["value"])
                term = scale_and_mask(parts.log_prob, site["scale"], site["mask"])
                if not is_identically_zero(parts.score_function):
                    scores.append(parts.score_function)
                    term = term.detach()
                log_q.append(term)
            loss = _total(log_q) - _total([_log_prob(site) for site in _sites(model_trace)])
            if scores:
                score = _total(scores)
                loss = loss + loss.detach() * (score - score.detach())
            losses.append(loss)
        return _total(losses) / self.num_particles

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss.item()


class Trace_ELBO(SurrogateELBO):
    """Pyro's name for the default settings."""


class TraceGraph_ELBO(SurrogateELBO):
    """Pyro's name for the default settings, where there are discrete sites."""


class TraceMeanField_ELBO(SurrogateELBO):
    """Pyro's name for analytic KL divergences."""
