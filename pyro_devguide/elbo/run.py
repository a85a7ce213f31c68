"""One run of a guide and its model, with every draw made by its site's estimator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Delta, Distribution, Unit
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide import rng
from pyro_devguide.capture.record import interpose
from pyro_devguide.elbo import estimators
from pyro_devguide.elbo.ancestry import Ancestry, union
from pyro_devguide.elbo.costs import PlateDim
from pyro_devguide.elbo.estimators import Draw
from pyro_devguide.elbo.tracker import Tracker
from pyro_devguide.elbo.wrappers import unwrapped

Message = Any  # One of Pyro's messages.


class Task(NamedTuple):
    """What to run, and how. A cost program is a guide without a model."""

    guide: Callable[..., Any]
    model: Callable[..., Any] | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]
    max_plate_nesting: float
    messenger: GuideMessenger | None = None  # It runs the model itself.
    particles: PlateDim | None = None


class Latent(NamedTuple):
    """An unobserved site. ``number`` is its place among the scored sites, if it is one."""

    site: Message
    draw: Draw
    parents: Ancestry | None
    number: int | None

    @property
    def layer(self) -> int:
        """The most sites with an opposite value that lie on one path to this site."""
        return self.parents.layer if self.parents else 0


def plates_of(site: Message) -> frozenset[PlateDim]:
    return frozenset((f.name, f.dim) for f in site["cond_indep_stack"] if f.dim is not None)


def is_partly_reparameterised(fn: Any) -> bool:
    """Whether, like a rejection sampler, it needs a score term besides its pathwise gradient."""
    own = getattr(type(unwrapped(fn)), "score_parts", Distribution.score_parts)
    return own is not Distribution.score_parts and fn.has_rsample


class TrackedRun(Messenger):
    """Draws the latent sites and learns which of them each later site depends on.

    ``scored`` says which sites that need a score are to be followed: all, or those named.
    Sites in ``given`` take that draw. Each site gains the key ``"escaped"``: the sites whose
    values had reached Python by then.
    """

    def __init__(
        self,
        program: Task,
        tracker: Tracker,
        scored: Collection[str] | None = None,
        given: Mapping[str, Draw] | None = None,
    ) -> None:
        super().__init__()
        self.program, self.tracker = program, tracker
        self.latents: dict[str, Latent] = {}
        self.params: dict[str, Tensor] = {}
        self.score_plates: list[frozenset[PlateDim]] = []
        self.escaped: Ancestry | None = None  # Values that escape after the last site do no harm.
        self.guide_factors: Ancestry | None = None
        self._scored, self._given = scored, given or {}
        self._in_guide, self._random_calls = True, self._randomness()
        # Whether the guide drew random numbers outside its sites, as dropout does. No later run
        # can repeat those. Known only if the tracker ran from the start.
        self.has_stray_noise = not interpose.AVAILABLE

    def execute(self, *, guide_only: bool = False) -> None:
        """Run the program and keep its traces."""
        guide, model, args, kwargs, *_ = self.program
        messenger = self.program.messenger
        with self:
            if messenger is not None:
                guide(*args, **kwargs)
                self.model_trace, self.guide_trace = messenger.get_traces()
                return
            self.guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
            self.model_trace = poutine.Trace()
            if model is not None and not guide_only:
                self._in_guide = False
                replayed = poutine.replay(model, trace=self.guide_trace)
                self.model_trace = poutine.trace(replayed).get_trace(*args, **kwargs)

    def _pyro_post_param(self, msg: Message) -> None:
        value = msg["value"]
        leaf = value.unconstrained() if hasattr(value, "unconstrained") else value
        if isinstance(leaf, Tensor) and leaf.is_leaf:
            self.params[msg["name"]] = leaf

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if msg["is_observed"] or (not self._in_guide and name in self.latents):
            return
        if self._in_guide:
            self.has_stray_noise |= self._randomness() != self._random_calls
        if name in self._given:
            msg["draw"] = self._given[name]
        elif self._in_guide and self._needs_estimator(msg):
            msg["draw"] = estimators.draw(msg, self.program.options)
        elif type(fn) is Delta and msg["value"] is None:
            msg["value"] = fn.v  # The very tensor, so that its density needs no comparison.
        if "draw" in msg and msg["draw"].value is not None:
            msg["value"] = msg["draw"].value

    def _needs_estimator(self, msg: Message) -> bool:
        if getattr(msg["fn"], "has_rsample", False):
            return "estimator" in msg["infer"] and not isinstance(unwrapped(msg["fn"]), Delta)
        return not site_is_subsample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        msg["escaped"] = self.escaped = self.tracker.escaped
        if msg["is_observed"]:
            if self._in_guide and isinstance(fn, Unit) and not fn.has_rsample:
                self._add_guide_factor(msg)
            return
        if not self._in_guide and name in self.latents:
            return
        draw = msg.pop("draw", None)
        if draw is not None and draw.value is not None and draw.value is not msg["value"]:
            draw = Draw()  # An outer handler has put another value in its place.
        needs_score = self._in_guide and (
            is_partly_reparameterised(fn) if draw is None else not draw.relaxed
        )
        parents = self.tracker.ancestry(msg["value"])
        number = None
        if needs_score and (self._scored is None or name in self._scored):
            if draw is not None and torch.is_tensor(msg["value"]) and msg["value"].requires_grad:
                msg["value"] = msg["value"].detach()
            # A replayed value was not computed from its distribution, yet depends on it.
            parents = union(parents, self.tracker.ancestry(*vars(unwrapped(fn)).values()))
            number = self._add_scored(msg, draw, union(parents, self.escaped))
        self.latents[name] = Latent(msg, draw or Draw(), union(parents, self.escaped), number)
        self._random_calls = self._randomness()

    def _randomness(self) -> tuple:
        """Changes with each random draw. Only a run that repeats another asks Python and NumPy."""
        return self.tracker.random_calls, rng.host_position() if self._given else None

    def _add_scored(self, msg: Message, draw: Draw | None, parents: Ancestry | None) -> int:
        number = len(self.score_plates)
        self.score_plates.append(plates_of(msg))
        layer = (parents.layer if parents else 0) + (draw is not None and draw.opposite is not None)
        self.tracker.add_source(msg["value"], union(parents, Ancestry(number, layer=layer)))
        return number

    def _add_guide_factor(self, msg: Message) -> None:
        """``has_rsample=False`` marks the density of draws made out of sight: all may use them."""
        is_elbo_guide = self.program.model is not None and self.program.messenger is None
        if is_elbo_guide and self._scored is None:
            number = len(self.score_plates)
            self.score_plates.append(plates_of(msg))
            self.guide_factors = union(self.guide_factors, Ancestry(number))
            self.latents[msg["name"]] = Latent(msg, Draw(), None, number)

    def draws(self) -> dict[str, Draw]:
        """What another run must be given to repeat this one."""
        return {
            name: Draw(value, relaxed=latent.draw.relaxed)
            for name, latent in self.latents.items()
            if torch.is_tensor(value := latent.site["value"])
        }
