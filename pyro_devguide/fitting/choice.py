"""Chooses `fit`'s guide and trainer from its options and the model's sites."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide, init_to_median
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.fitting.gaussian.whitened import WhitenedTrainer, is_plain_gaussian
from pyro_devguide.fitting.loop.parameters import fresh
from pyro_devguide.fitting.loop.trainer import GuideTrainer, Trainer, initialise
from pyro_devguide.placement.promotion import unpromoted
from pyro_devguide.posterior.padding import pad


def trainer_for(
    data: Data,
    guide: Any,
    elbo: Any,
    particles: int | None,
    noncentre: bool,
    init: Mapping[str, Any] | None,
) -> Trainer:
    """Take ``fit``'s options, with ``guide`` a guide, a class of guides or ``None``."""
    make = None
    if isinstance(guide.func if isinstance(guide, functools.partial) else guide, type):
        make, guide = guide, fresh(guide(unpromoted(data.user_model)))
    _check_sites(data, guide)
    if guide is None and not data.survey.names("continuous"):
        guide = _no_latent_sites
    if guide is None or is_plain_gaussian(guide):
        return WhitenedTrainer(data, guide, elbo, particles, noncentre, _strategy(data, init or {}))

    # A guide that holds the model must hold the minibatched one, if it sees any rows.
    sees_rows = isinstance(guide, Messenger) or (
        isinstance(guide, AutoGuide) and data.local_sites()
    )
    if sees_rows and data.model is not data.user_model:
        if make is None:
            raise ValueError(
                f"This {type(guide).__name__} was built on the model for all the rows. To train it "
                "on minibatches, pass its class, or a functools.partial of its class."
            )
        guide = make(data.model)
    adapted = None if isinstance(guide, (AutoGuide, Messenger)) else data.adapt_guide(guide)
    if adapted is not None and data.plates and data.model is not data.user_model:
        # Parameters sized by the data must cover all the rows, not silently serve every batch.
        with torch.no_grad():
            initialise(guide, data)
    if isinstance(guide, AutoGuide):  # Other guides can share the model's masks.
        pad(data)
    return GuideTrainer(data, guide, elbo, particles, adapted)


def _strategy(data: Data, values: Mapping[str, Any]) -> Program:
    """An ``init_loc_fn`` that gives these values, and the medians of other sites."""
    sites, tensors = data.survey.sites, {}
    for name, value in values.items():
        if name not in data.survey.names("continuous"):
            raise ValueError(f"init names {name!r}, which is no continuous latent site.")
        place, shape = sites[name].place, sites[name].shape
        try:
            tensor = torch.as_tensor(value, dtype=place.dtype, device=place.device)
            tensors[name] = tensor.expand(shape)
        except (RuntimeError, TypeError, ValueError):
            raise ValueError(
                f"init for {name!r} must be a number, or numbers of shape {tuple(shape)}."
            ) from None

    def strategy(site: Any) -> Tensor:
        if (value := tensors.get(site["name"])) is None:
            return init_to_median(site)
        if not site["fn"].support.check(value).all():
            raise ValueError(f"init for {site['name']!r} is outside {site['fn'].support}.")
        return value

    return strategy if tensors else init_to_median


def _check_sites(data: Data, guide: Any) -> None:
    if guide is None and (discrete := data.survey.names("discrete")):
        raise ValueError(
            f"Site {discrete[0]!r} is discrete. {data.survey.way_to_sum_out(discrete[0])}. Or pass "
            "a guide that samples it, and fit will use score-function gradients."
        )
    rows_unknown = data.noisy and not data.plates and not data.survey.given_indices
    if rows_unknown and data.local_sites() and (guide is None or isinstance(guide, AutoGuide)):
        raise ValueError(
            f"Site {data.local_sites()[0]!r} has a value for each row, but the guide cannot tell "
            "which rows a batch holds. Use batch_size=, give the plate the batch's indices with "
            "subsample=, or pass an amortised guide."
        )


def _no_latent_sites(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """The guide of a model that has only parameters and enumerated sites."""
    return {}
