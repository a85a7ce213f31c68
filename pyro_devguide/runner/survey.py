"""One pass through a model, to learn its sites and meet its faults before training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_site_shape
from torch.distributions import constraints

from pyro_devguide.model.survey import LATENT, init_to_origin, kind_of
from pyro_devguide.placement import placed
from pyro_devguide.runner.messages import RunError, quoted


class Site(NamedTuple):
    """``kind`` is latent, observed, factor, deterministic or parameter."""

    name: str
    kind: str
    shape: tuple[int, ...]
    event_dim: int
    device: torch.device
    dtype: torch.dtype


@dataclass
class Survey:
    """A model's sites, and the full size of each plate."""

    sites: dict[str, Site] = field(default_factory=dict)
    plates: dict[str, int] = field(default_factory=dict)

    def size(self, kind: str) -> int:
        """How many numbers the sites of one kind hold."""
        return sum(math.prod(site.shape) for site in self.sites.values() if site.kind == kind)


def survey_model(model: Callable[..., Any], arguments: Mapping[str, Any]) -> Survey:
    """Run and score the model where a fit would start. The param store is left as it was."""

    def survey_from(init: Callable[[Any], Any]) -> Survey:
        # Not from the prior: a draw from a wide one can overflow a sound model.
        start = InitMessenger(lambda site: init(site) if kind_of(site) == "continuous" else None)
        surveyor = _Surveyor()
        with pyro.get_param_store().scope(), torch.no_grad():
            placed(surveyor(start(model)))(**arguments)
        return surveyor.survey

    try:
        return survey_from(init_to_origin)
    except (ValueError, torch.linalg.LinAlgError):
        return survey_from(init_to_median)


class _Surveyor(Messenger):
    def __enter__(self) -> Any:
        self.survey = Survey()  # Placement may try the model out first.
        return super().__enter__()

    def _pyro_post_param(self, msg: Any) -> None:
        self._add(msg, "parameter", 0)

    def _pyro_post_sample(self, msg: Any) -> None:
        fn = msg["fn"]
        if site_is_subsample(msg):
            self.survey.plates[msg["name"]] = fn.size
            return
        if msg["name"] in self.survey.sites:
            raise ValueError(f"two sites are named {msg['name']!r}")
        kind = kind_of(msg)
        self._add(msg, "latent" if kind in LATENT else kind, len(getattr(fn, "event_shape", ())))
        if msg["mask"] is not False:
            _score(msg)

    def _add(self, msg: Any, kind: str, event_dim: int) -> None:
        if isinstance(value := msg["value"], torch.Tensor):
            site = Site(msg["name"], kind, tuple(value.shape), event_dim, value.device, value.dtype)
            self.survey.sites[site.name] = site


def _score(msg: Any) -> None:
    fn, value = msg["fn"], msg["value"]
    try:
        log_prob = fn.log_prob(value)
    except ValueError:
        inside = fn.support.check(value)
        if inside.all():
            raise
        base = fn
        while hasattr(base, "base_dist") and not hasattr(base, "transforms"):
            base = base.base_dist
        # A support that moves with the latents may yet come to hold the data.
        if not msg["is_observed"] or constraints.is_dependent(type(base).support):
            return
        index = (~inside).nonzero()[0].tolist()
        raise RunError(
            f"site {quoted(msg['name'])} observes {quoted(value[tuple(index)].tolist())}"
            f"{f' at index {index}' if index else ''}, which {type(base).__name__} cannot produce."
        ) from None
    if pyro.poutine.util.is_validation_enabled():
        check_site_shape({**msg, "log_prob": log_prob}, math.inf)  # type: ignore[arg-type]
