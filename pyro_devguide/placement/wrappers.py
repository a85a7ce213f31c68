"""Callables that run a model, or a model and its guide, where their data is."""

from __future__ import annotations

import functools
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Program
from pyro_devguide.placement.ambient import Ambient, is_being_placed
from pyro_devguide.placement.choice import FAULTS, Request, gather, nominate, settle
from pyro_devguide.placement.evidence import SelfPlaced, search
from pyro_devguide.placement.place import Place
from pyro_devguide.rng import private_rng

model_is_placed = ContextVar("model_is_placed", default=False)
"""True while a guide runs whose model will be placed with it."""
_VERDICTS: weakref.WeakKeyDictionary[Any, dict[Any, Ambient]] = weakref.WeakKeyDictionary()


def placed(
    model: Program, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Program:
    """Make a model run on its data's device and dtype, for use with Pyro's own ELBOs or MCMC.

    Priors such as ``Normal(0., 1.)``, and tensors created without a device or dtype, follow the
    model's parameters, else its arguments, else its observations. ``device`` and ``dtype``
    override that choice. This package's guides, ELBOs and ``Predictive`` need no such wrapper.

    Args:
        model: A Pyro model.

    Returns:
        A model that takes the same arguments.

    Examples:
        >>> pyro.poutine.trace(dg.placed(model)).get_trace(y.double()).nodes["mean"]["value"].dtype
        torch.float64
    """
    if not callable(model):
        raise TypeError(f"placed() takes a model, but got {model!r}")
    request = Request.parse(device, dtype)
    if isinstance(model, torch.nn.Module):
        return _PlacedModule(model, request)
    wrapper = functools.partial(_run_placed, (model, request))
    return functools.update_wrapper(wrapper, model, updated=())


class _PlacedModule(torch.nn.Module):
    """Keeps a model's parameters within reach of optimisers and ``to()``."""

    def __init__(self, model: torch.nn.Module, request: Request) -> None:
        super().__init__()
        self.model, self.request = model, request

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run_placed((self.model, self.request), *args, **kwargs)


def _run_placed(subject: tuple[Program, Request], /, *args: Any, **kwargs: Any) -> Any:
    model, request = subject
    if request == Request() and is_being_placed():
        return model(*args, **kwargs)
    return choose(model, None, args, kwargs, request, always_try=True).run(model, args, kwargs)


def placed_pair(model: Program, guide: Program) -> tuple[Program, Program]:
    """Wrap a model and any guide so that both run in one place. Call the guide first."""
    inner = peel(guide)[1]
    chosen: list[Ambient] = []

    def ambient(args: Any, kwargs: Any) -> Ambient:
        if isinstance(inner, SelfPlaced) and inner._ambient is not None:
            return inner._ambient
        for part in search(guide).guides:  # A function may wrap a guide that was given a place.
            if part._ambient is not None and part._ambient.forces:
                return part._ambient
        return chosen[0] if chosen else choose(model, guide, args, kwargs, Request())

    def placed_model(*args: Any, **kwargs: Any) -> Any:
        return ambient(args, kwargs).run(model, args, kwargs)

    def placed_guide(*args: Any, **kwargs: Any) -> Any:
        token = model_is_placed.set(True)
        try:
            if isinstance(inner, SelfPlaced):
                return guide(*args, **kwargs)
            chosen[:] = [choose(model, guide, args, kwargs, Request())]
            return chosen[0].run(guide, args, kwargs)
        finally:
            model_is_placed.reset(token)

    if isinstance(inner, SelfPlaced) and inner._ambient and inner._ambient.place == Place.default():
        return placed_model, guide
    # Pyro finds a GuideMessenger by unwrapping partials to their second argument.
    return placed_model, functools.partial(_call_first, placed_guide, inner)


def _call_first(fn: Program, _: Program, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def choose(
    model: Program,
    guide: Program | None,
    args: Any,
    kwargs: Any,
    request: Request,
    always_try: bool = False,
) -> Ambient:
    """The ambient place for one call. A place other than the default is tried out first, once."""
    testimony = gather(model, args, kwargs, guide)
    ballot = nominate(testimony, request)
    best = ballot.candidates[0]
    if None not in request:
        return best
    if not ballot.conflict and best.place == Place.default():
        has_evidence = any(places for _, places in testimony)
        only_wide = all(ambient.place == ambient.place.working for ambient in ballot.candidates)
        if only_wide and (has_evidence or not always_try):
            return best

    def trial(ambient: Ambient, witness: Messenger) -> None:
        with poutine.block(), pyro.validation_enabled(False), private_rng(ambient.place.device):
            ambient.run(model, args, kwargs, witness)
            if guide is not None:
                with poutine.trace() as tracer:
                    ambient.run(guide, args, kwargs)
                ambient.run(poutine.replay(model, tracer.trace), args, kwargs, witness)

    verdicts: dict[Any, Ambient] = {}
    inner = peel(model)[1]
    with suppress(TypeError):  # Not every callable is hashable or can be weakly referenced.
        verdicts = _VERDICTS.setdefault(getattr(inner, "__self__", inner), verdicts)
    key = (request, *(ambient.place for ambient in ballot.candidates))
    if key not in verdicts:
        try:
            verdicts[key] = settle(testimony, request, trial)[0]
        except FAULTS:  # The prior may be improper; any real fault recurs in the real run.
            verdicts[key] = best
    return verdicts[key]
