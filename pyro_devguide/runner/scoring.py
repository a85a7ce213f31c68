"""Scores a model once before training, to meet its faults and name the data behind them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_site_shape
from torch.distributions import constraints

from pyro_devguide.model.kinds import with_own_plates
from pyro_devguide.model.survey import Survey
from pyro_devguide.runner.integers import COUNT_FROM_ZERO
from pyro_devguide.runner.messages import RunError, quoted

_CLASSES = (torch.distributions.Categorical, torch.distributions.Bernoulli)


def survey_model(model: Callable[..., Any], arguments: Mapping[str, Any]) -> Survey:
    """Run and score the model where a fit would start. The param store is left as it was."""
    with pyro.get_param_store().scope(), torch.no_grad():
        return Survey.of(_FaultFinder()(model), (), arguments, validate=True)


class _FaultFinder(Messenger):
    """A handler that scores each site, and so meets bad data at its name."""

    def __enter__(self) -> Any:
        self.names: set[str] = set()  # Placement may try the model out first.
        return super().__enter__()

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        if msg["name"] in self.names:
            raise ValueError(f"two sites are named {msg['name']!r}")
        self.names.add(msg["name"])
        if msg["mask"] is not False:
            _score(msg)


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
        from_one = isinstance(base, _CLASSES) and bool(value.min() >= 1)
        # A support that moves with the latents may yet come to hold the data.
        moves = constraints.is_dependent(type(base).support) and not from_one
        if not msg["is_observed"] or moves:
            return
        index = (~inside).nonzero()[0].tolist()
        raise RunError(
            f"site {quoted(msg['name'])} observes {quoted(value[tuple(index)].tolist())}"
            f"{f' at index {index}' if index else ''}, which {type(base).__name__} cannot produce."
            + f" Its classes start at 0. {COUNT_FROM_ZERO}"
            * from_one
        ) from None
    if pyro.poutine.util.is_validation_enabled():
        check_site_shape(with_own_plates({**msg, "log_prob": log_prob}), math.inf)  # type: ignore[arg-type]
