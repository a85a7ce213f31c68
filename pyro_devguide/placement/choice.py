"""Weigh the evidence for each ambient place, and keep the best one in which the model runs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple, TypeVar

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_devguide.errors import first_line
from pyro_devguide.placement.ambient import REQUESTED, Ambient
from pyro_devguide.placement.evidence import search
from pyro_devguide.placement.place import Place, is_half

T = TypeVar("T")
FAULTS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
Testimony = list[tuple[str, set[Place]]]
"""Pairs of a source and the places that it holds, the weightiest source first."""


class Request(NamedTuple):
    """What ``device=``, ``dtype=`` or ``guide.to()`` asked for."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def parse(cls, device: torch.device | str | int | None, dtype: torch.dtype | None) -> Request:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point torch.dtype, but got {dtype!r}")
        # A tensor's device has its index filled in, so it compares equal to other tensors'.
        return cls(None if device is None else torch.empty(0, device=device).device, dtype)


class Ballot(NamedTuple):
    """The places to try, best first, and the disagreement behind them if there is one."""

    candidates: tuple[Ambient, ...]
    conflict: str


def gather(model: Any, args: Any, kwargs: Any, guide: Any = None) -> Testimony:
    """Collect the evidence that can be had without running anything."""
    inside, passed = search(model), search(*args, *kwargs.values())
    return [
        ("model parameters", inside.parameters | passed.parameters),
        ("guide parameters", search(guide).parameters),
        ("arguments", passed.data),
        ("tensors the model holds", inside.data),
    ]


def nominate(testimony: Testimony, request: Request) -> Ballot:
    """Rank the places. Device and dtype are each decided by the first source that has a view."""
    default = Place.default()
    device_views, dtype_views = [], []
    for source, places in testimony:
        floats = {place for place in places if place.dtype.is_floating_point}
        # Indices often stay on the CPU, so they only ever speak for another device.
        others = {place.device for place in places} - {default.device}
        device_views.append((source, {place.device for place in floats} or others))
        dtype_views.append((source, {place.dtype for place in floats}))
    devices, device_conflict = _rank(device_views, default.device, request.device)
    dtypes, dtype_conflict = _rank(dtype_views, default.dtype, request.dtype)
    candidates = (
        Ambient(Place(device, dtype), devices[device], dtypes[dtype])
        for device, dtype in product(devices, dtypes)
    )
    return Ballot(tuple(candidates), device_conflict or dtype_conflict)


def _rank(
    views: list[tuple[str, set[Any]]], default: T, asked: T | None
) -> tuple[dict[T, str], str]:
    if asked is not None:
        return {asked: REQUESTED}, ""
    ranked: dict[T, str] = {}
    conflict = ""
    for source, values in views:
        wide = {v for v in values if not (isinstance(v, torch.dtype) and is_half(v))}
        if len(wide) == 1:
            ranked[wide.pop()] = source
            break
        if wide:
            conflict = f"the {source} disagree ({' and '.join(sorted(map(str, wide)))})"
            break
    ranked.setdefault(default, "default")
    for source, values in views:  # Last resorts, for a model that Pyro cannot run either.
        for value in sorted(values, key=str):
            ranked.setdefault(value, source)
    return ranked, conflict


class _Witness(Messenger):
    """Notes where the sites of a trial run are and, if asked, that each can be scored."""

    def __init__(self, score: bool) -> None:
        super().__init__()
        self.score = score
        self.observed: set[Place] = set()
        self.latent: dict[Place, str] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        value = msg["value"]
        if site_is_subsample(msg) or not isinstance(value, torch.Tensor):
            return
        if not msg["is_observed"]:
            self.latent.setdefault(Place.of(value), msg["name"])
        elif value.numel() and not msg["infer"].get("_deterministic"):
            self.observed.add(Place.of(value))
        if self.score and msg["mask"] is not False:
            with torch.no_grad():
                try:
                    msg["fn"].log_prob(value)
                except (ValueError, NotImplementedError):  # Neither is about placement.
                    return

    def _pyro_sample(self, msg: Any) -> None:
        # Placement may fail at this very site, before it has been post-processed.
        value = msg["value"]
        if msg["is_observed"] and isinstance(value, torch.Tensor) and not value.is_cpu:
            self.observed.add(Place.of(value))


def settle(
    testimony: Testimony, request: Request, trial: Callable[[Ambient, Messenger], T]
) -> tuple[Ambient, T]:
    """Return the best place in which ``trial`` runs, and its result. If none, raise its error."""
    ballot = nominate(testimony, request)
    failures: dict[Place, Exception] = {}
    heard_sites = False
    while (ambient := _untried(ballot.candidates, failures)) is not None:
        witness = _Witness(score=ambient.place != Place.default() and len(ballot.candidates) > 1)
        store = pyro.get_param_store()
        known = set(store.keys())
        try:
            result = trial(ambient, witness)
        except FAULTS as error:
            failures[ambient.place] = error
        if not heard_sites:
            heard_sites = True
            ballot = nominate([*testimony, ("observed sites", witness.observed)], request)
        best = _untried(ballot.candidates, failures)
        if best is not None and best.place == ambient.place:
            _report(best, ballot, failures, witness)
            return best, result
        for name in store.keys() - known:  # They were created in a place that lost.
            del store[name]
    raise next(iter(failures.values()))


def _untried(candidates: Iterable[Ambient], failures: dict[Place, Exception]) -> Ambient | None:
    return next((ambient for ambient in candidates if ambient.place not in failures), None)


def _report(
    chosen: Ambient, ballot: Ballot, failures: dict[Place, Exception], witness: _Witness
) -> None:
    site = witness.latent.get(chosen.place)
    if site is None or chosen.place != Place.default():
        return
    reason, best = ballot.conflict, ballot.candidates[0].place
    if best in failures:
        error = first_line(failures[best].__cause__ or failures[best])
        reason = f"the data is on {best}, where the model fails ({error})"
    if reason:
        warnings.warn(
            f"Site {site!r} and others like it stay on {chosen.place}, as in Pyro, because "
            f"{reason}. Pass device= or dtype= to the guide to choose.",
            stacklevel=2,
        )
