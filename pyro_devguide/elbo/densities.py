"""Turn the sites of a finished run into costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from pyro.distributions.util import is_identically_zero, scale_and_mask, sum_rightmost
from pyro.infer.util import is_validation_enabled
from pyro.poutine.util import site_is_subsample
from pyro.util import check_if_enumerated, check_model_guide_match, check_site_shape
from torch import Tensor
from torch.overrides import is_tensor_like

from pyro_devguide.elbo import path_derivative, stacking
from pyro_devguide.elbo.accumulator import widened
from pyro_devguide.elbo.ancestry import union
from pyro_devguide.elbo.costs import AddedCost, Cost
from pyro_devguide.elbo.estimators import relaxed_log_prob
from pyro_devguide.elbo.run import Message, TrackedRun, is_partly_reparameterised
from pyro_devguide.elbo.wrappers import is_masked, rewrapped, unwrapped
from pyro_devguide.model.kinds import with_own_plates

_MOST_SITES_IN_A_MESSAGE = 100


def sample_sites(trace: poutine.Trace) -> Iterator[Message]:
    """The sample sites of a trace, less those of plates and ``pyro.deterministic``."""
    for site in trace.nodes.values():
        if site["type"] != "sample" or site_is_subsample(site):
            continue
        if not (site["is_observed"] and getattr(site["fn"], "_mask", None) is False):
            yield site


class Densities:
    """The ``costs`` of a run, and the ``scores`` of its scored sites by name.

    With ``stick``, ``fixed_draws`` holds log densities whose gradient is to be subtracted.
    ``stick`` maps a site to the distribution that gives those, where that is not the site's own.
    """

    def __init__(
        self, run: TrackedRun, stick: dict[str, Any] | None = None, stack: bool = True
    ) -> None:
        self.costs: list[Cost] = []
        self.scores: dict[str, Tensor] = {}
        self.fixed_draws: list[Tensor] = []
        self._run, self._stick = run, stick
        self._validate = is_validation_enabled()
        program = run.program
        if self._validate and program.model is not None:
            check_model_guide_match(run.model_trace, run.guide_trace, program.max_plate_nesting)
            check_if_enumerated(run.guide_trace)
        self._guide_sites = {site["name"]: site for site in sample_sites(run.guide_trace)}
        self._kl_sites = self._safe_for_kl() if program.options["analytic_kl"] else set()
        stack = stack and program.model is not None and not run.score_plates
        sites: Iterable[Message] = sample_sites(run.model_trace)
        for site in self._unstacked(sites, "model site", negated=True) if stack else sites:
            self._visit(site, run.model_trace, self._add_model_site)
        sites = self._guide_sites.values()
        for site in self._unstacked(sites, "guide site") if stack and stick is None else sites:
            self._visit(site, run.guide_trace, self._add_guide_site)

    def _unstacked(
        self, sites: Iterable[Message], kind: str, negated: bool = False
    ) -> list[Message]:
        """Add the costs of the sites that can be scored together, and return the others."""
        sites, groups, done = list(sites), defaultdict(list), set()
        for site in sites if len(sites) >= stacking.FEWEST_SITES else ():
            if site["name"] not in self._kl_sites and not self._is_relaxed(site):
                groups[stacking.signature(site)].append(site)
        for key, group in groups.items():
            if key is None or len(group) < stacking.FEWEST_SITES:
                continue
            try:
                value = _weighted(group[0], stacking.stacked_log_prob(group))
            except ValueError:  # Scored one by one, the site at fault will be named.
                continue
            for site in group:
                self._check_shape(site, site["fn"].batch_shape)
            names = [site["name"] for site in group]
            self.costs.append(Cost(kind, names, value, negated))
            done.update(names)
        return [site for site in sites if site["name"] not in done]

    def _is_relaxed(self, site: Message) -> bool:
        latent = None if site["is_observed"] else self._run.latents.get(site["name"])
        return latent is not None and latent.draw.relaxed

    def _visit(self, site: Message, trace: poutine.Trace, add: Any) -> None:
        self._run.tracker.escaped = site["escaped"]
        try:
            add(site)
        except ValueError as error:
            name = site["name"]
            shapes = trace.format_shapes(last_site=name) * (len(trace) <= _MOST_SITES_IN_A_MESSAGE)
            raise ValueError(
                f"Error while computing log_prob at site {name!r}:\n{error}\n{shapes}"
            ) from error
        except RuntimeError as error:
            error.add_note(f"Raised while computing log_prob at site {site['name']!r}.")
            raise

    def _add_model_site(self, site: Message) -> None:
        name = site["name"]
        if isinstance(site["fn"], AddedCost):
            self._add_cost(site)
        elif name in self._kl_sites and self._add_kl(site, self._guide_sites[name]):
            del self._guide_sites[name]
        else:
            self._add(site, self._log_prob(site), "model site", negated=True)

    def _add_guide_site(self, site: Message) -> None:
        fn, latent = site["fn"], self._run.latents.get(site["name"])
        is_elbo = self._run.program.model is not None
        if isinstance(fn, AddedCost):
            self._add_cost(site)
        elif latent is not None and latent.number is not None:
            log_prob = self._scored_log_prob(site)
            if is_elbo:
                self._add(site, log_prob, "guide site")
        elif is_elbo:
            self._add(site, self._pathwise_log_prob(site), "guide site")
        elif isinstance(fn, Unit):
            self._add(site, self._log_prob(site), "factor", negated=True)

    def _log_prob(self, site: Message) -> Tensor:
        fn, value = site["fn"], site["value"]
        if type(fn) is Delta and value is fn.v and fn.log_density.shape == fn.batch_shape:
            return fn.log_density
        if self._is_relaxed(site):
            return relaxed_log_prob(fn, value)
        return self._plain_log_prob(fn, site)

    def _plain_log_prob(self, fn: Any, site: Message) -> Tensor:
        if site["args"] or site["kwargs"]:
            return fn.log_prob(site["value"], *site["args"], **site["kwargs"])
        return self._run.tracker.log_prob(fn, site["value"])

    def _pathwise_log_prob(self, site: Message) -> Tensor:
        if self._stick is None or not path_derivative.applies(site):
            return self._log_prob(site)
        log_prob, at_fixed_draw = path_derivative.log_probs(site, self._stick.get(site["name"]))
        if at_fixed_draw is not None:
            self.fixed_draws.append(_weighted(site, at_fixed_draw))
        return log_prob

    def _scored_log_prob(self, site: Message) -> Tensor:
        """Keep the score, unmasked because a masked value may still be used downstream.

        The density's own gradient has mean zero, so it is left out.
        """
        fn, value, base = site["fn"], site["value"], unwrapped(site["fn"])
        if is_partly_reparameterised(fn) and "estimator" not in site["infer"]:
            log_prob, score, pathwise = base.score_parts(value)
            if pathwise is not log_prob:
                log_prob = log_prob.detach()
                if not is_identically_zero(pathwise):
                    log_prob = log_prob + (pathwise - pathwise.detach())
        else:
            score = self._plain_log_prob(base, site)
            log_prob = score.detach()
        if not is_identically_zero(score):
            self.scores[site["name"]] = sum_rightmost(
                score, len(fn.event_shape) - len(base.event_shape)
            )
        return rewrapped(fn, log_prob)

    def _safe_for_kl(self) -> set[str]:
        """Sites whose prior cannot depend on anything that the guide drew after them."""
        order = {name: position for position, name in enumerate(self._guide_sites)}
        safe, latest = set(), -1
        for site in sample_sites(self._run.model_trace):
            name = site["name"]
            if not site["is_observed"] and order.get(name, -1) > latest:
                latest, fn = order[name], self._guide_sites[name]["fn"]
                # Pyro's KL for a Delta drops its log_density, the Jacobian of an autoguide.
                is_delta = isinstance(unwrapped(fn), Delta)
                if fn.has_rsample and not is_delta and self._run.latents[name].number is None:
                    safe.add(name)
        return safe

    def _add_kl(self, site: Message, guide_site: Message) -> bool:
        prior, posterior = site["fn"], guide_site["fn"]
        p, q = unwrapped(prior), unwrapped(posterior)
        masked = is_masked(prior) or is_masked(posterior)
        try:
            if len(p.event_shape) == len(q.event_shape):
                kl = rewrapped(prior, torch.distributions.kl_divergence(q, p))
            elif masked:
                return False
            else:
                kl = torch.distributions.kl_divergence(posterior, prior)
        except NotImplementedError:
            return False
        self._add(site, kl, "KL divergence at site")
        self._check_shape(guide_site, kl.shape)
        if masked or not all(_same(site[key], guide_site[key]) for key in ("scale", "mask")):
            # a log q - b log p = b KL + (a - b) log q, and the last term is exactly 0 if a = b.
            log_q = q.log_prob(site["value"])
            as_prior = rewrapped(prior if masked else posterior, log_q)
            self._add(guide_site, rewrapped(posterior, log_q), "guide site")
            self._add(site, as_prior, "guide site", negated=True)
        return True

    def _add_cost(self, site: Message) -> None:
        # A cost is summed anyway, so a dim without a plate matters only beside particles.
        strict = self._run.program.options["vectorize_particles"]
        self._add(site, site["fn"].cost, "cost", check_shape=strict)

    def _add(
        self,
        site: Message,
        term: Tensor,
        kind: str,
        negated: bool = False,
        check_shape: bool = True,
    ) -> None:
        if check_shape:
            self._check_shape(site, term.shape)
        value, tracker = _weighted(site, term), self._run.tracker
        if not self._run.score_plates:
            self.costs.append(Cost(kind, (site["name"],), value, negated))
            return
        ancestry = union(union(tracker.ancestry(value), tracker.escaped), self._run.guide_factors)
        plates = frozenset(
            (frame.name, frame.dim)
            for frame in site["cond_indep_stack"]
            if frame.dim is not None and -frame.dim <= value.dim() and value.shape[frame.dim] != 1
        )
        self.costs.append(Cost(kind, (site["name"],), value, negated, plates, ancestry))

    def _check_shape(self, site: Message, shape: torch.Size) -> None:
        if self._validate and (shape or site["cond_indep_stack"]):
            site["log_prob"] = SimpleNamespace(shape=shape)  # All that Pyro's check looks at.
            program = self._run.program
            checked = with_own_plates(site) if program.options.get("plates_optional") else site
            check_site_shape(checked, program.max_plate_nesting)  # type: ignore[arg-type]


def _weighted(site: Message, term: Tensor) -> Tensor:
    return scale_and_mask(widened(term), site["scale"], site["mask"])


def _same(a: Any, b: Any) -> bool:
    return a is b or (not is_tensor_like(a) and not is_tensor_like(b) and a == b)
