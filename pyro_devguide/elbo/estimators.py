"""Gradient estimators for sites that cannot be reparameterised.

An estimator turns a site's distribution into a ``Draw``. The loss then gains the gradient of
``score * (downstream cost - baseline)``, or, for a relaxed draw, the gradient through the value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor
from torch.distributions import Bernoulli, OneHotCategorical

from pyro_devguide.elbo.accumulator import beside, widened
from pyro_devguide.elbo.wrappers import rewrapped, unwrapped


class Draw(NamedTuple):
    """What an estimator made of one site. The defaults describe the score function."""

    value: Tensor | None = None  # None leaves the drawing to Pyro.
    score: Tensor | None = None  # With an opposite, it takes the place of the log density.
    relaxed: bool = False  # The gradient flows through the value, and there is no score.
    opposite: Tensor | None = None  # A second value, whose downstream cost is the baseline.

    def detached(self) -> Draw:
        return self if self.value is None else self._replace(value=self.value.detach())


class Estimator(NamedTuple):
    """A way to draw a site and estimate its gradient, and the families that it serves."""

    draw: Callable[[Any, Mapping[str, Any]], Draw]
    families: tuple[type, ...]


def _score_function(fn: Any, options: Mapping[str, Any]) -> Draw:
    return Draw()


def _gumbel_softmax(fn: Any, options: Mapping[str, Any]) -> Draw:
    """The relaxation of Jang, Gu and Poole (2017) and Maddison, Mnih and Teh (2017)."""
    base = unwrapped(fn)
    logits, noise = _logits_and_noise(fn)
    limits = torch.finfo(noise.dtype)
    noise = noise.clamp(limits.tiny, 1 - limits.eps)
    binary = isinstance(base, Bernoulli)
    noisy = logits + noise.logit() if binary else logits - (-noise.log()).log()
    temperature = options["temperature"]
    cooled = noisy / (beside(temperature, noisy) if torch.is_tensor(temperature) else temperature)
    value = cooled.sigmoid() if binary else cooled.softmax(-1)
    if options["straight_through"]:
        if binary:
            hard = noisy > 0
        else:
            hard = noisy.argmax(-1, True) == torch.arange(noisy.shape[-1], device=noisy.device)
        value = hard + (value - value.detach())
    return Draw(value.to(base.logits.dtype), relaxed=True)


def _disarm(fn: Any, options: Mapping[str, Any]) -> Draw:
    """Dong, Mnih and Tucker (2020): (f(b) - f(b')) (b - b') sigmoid(|logit|) / 2."""
    logits, noise = _logits_and_noise(fn)
    fixed = logits.detach()
    probs = fixed.sigmoid()
    dtype = unwrapped(fn).logits.dtype
    value, opposite = (noise < probs).to(dtype), (noise >= 1 - probs).to(dtype)
    slope = 0.5 * (value - opposite) * fixed.abs().sigmoid()
    # Where the two values agree the logit may be infinite, and 0 * inf is NaN.
    score = sum_rightmost(slope * torch.where(slope == 0, 0.0, logits), len(fn.event_shape))
    return Draw(value, score, opposite=opposite)


def _logits_and_noise(fn: Any) -> tuple[Tensor, Tensor]:
    logits = widened(unwrapped(fn).logits)
    shape = fn.batch_shape + fn.event_shape
    return logits, torch.rand(shape, dtype=logits.dtype, device=logits.device)


ESTIMATORS = {
    "score_function": Estimator(_score_function, (object,)),
    "gumbel_softmax": Estimator(_gumbel_softmax, (Bernoulli, OneHotCategorical)),
    "disarm": Estimator(_disarm, (Bernoulli,)),
}


def check_options(options: Mapping[str, Any], where: str) -> None:
    name, temperature = options["estimator"], options["temperature"]
    if not isinstance(name, str) or name not in ESTIMATORS:
        raise ValueError(f"Unknown estimator {name!r} {where}. Choose from {list(ESTIMATORS)}.")
    if not torch.is_tensor(temperature) and not (
        isinstance(temperature, int | float) and temperature > 0
    ):
        raise ValueError(
            f"The temperature {where} must be a positive number or tensor, not {temperature!r}."
        )


def draw(site: Mapping[str, Any], defaults: Mapping[str, Any]) -> Draw:
    """Apply the site's own estimator, or else the ELBO's if that serves its distribution."""
    options = {**defaults, **site["infer"]}
    check_options(options, f"at site {site['name']!r}")
    estimator, base = ESTIMATORS[options["estimator"]], unwrapped(site["fn"])
    if isinstance(base, estimator.families):
        # A value that a handler has already fixed can only be scored.
        return estimator.draw(site["fn"], options) if site["value"] is None else Draw()
    if "estimator" in site["infer"]:
        raise ValueError(
            f"Site {site['name']!r} is {type(base).__name__}, but {options['estimator']!r} serves "
            f"only {' and '.join(family.__name__ for family in estimator.families)}. "
            "Change its distribution, or use 'score_function'."
        )
    return Draw()


def relaxed_log_prob(fn: Any, value: Tensor) -> Tensor:
    """The log density of a discrete distribution, extended linearly between its corners."""
    base = unwrapped(fn)
    if isinstance(base, Bernoulli):
        logits, value = torch.broadcast_tensors(base.logits, value)
        term = -torch.nn.functional.binary_cross_entropy_with_logits(
            logits, value.to(logits.dtype), reduction="none"
        )
    elif isinstance(base, OneHotCategorical):
        impossible = (value == 0) & base.logits.isneginf()
        term = (value * torch.where(impossible, 0.0, base.logits)).sum(-1)
    else:
        raise ValueError(
            f"'gumbel_softmax' needs a Bernoulli or OneHotCategorical prior, not "
            f"{type(base).__name__}. Change the prior, or use 'score_function'."
        )
    return rewrapped(fn, term)
