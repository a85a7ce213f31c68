"""Learns a model's `Structure` from one run under an `AxisTracer`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.axes.tracer import OUTSIDE, AxisTracer
from pyro_devguide.model.arguments import Array, shape_of, with_arrays
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.kinds import LATENT, kind_of
from pyro_devguide.model.probes import Starting
from pyro_devguide.model.structure import ARGUMENT, Numbered, SiteNode, Structure, turns_by_family
from pyro_devguide.model.terms import Entries
from pyro_devguide.placement import placed
from pyro_devguide.rng import private_rng


@torch.no_grad()
def structure_of(model: Program, call: Call, init: Program) -> Structure:
    """``init`` gives the continuous latent sites values at which the model runs."""
    tracing = _Tracing()
    args, kwargs = with_arrays(model, call, tracing.argument)
    start = Starting(lambda site: init(site) if kind_of(site) == "continuous" else None)
    with poutine.block(), full_plates(), pyro.validation_enabled(False), private_rng(seed=0):
        placed(tracing(start(model)))(*args, **kwargs)
    return tracing.structure()


class _Tracing(Messenger):
    """Runs a model under a tracer, and shows it each site's value and density."""

    def __init__(self) -> None:
        super().__init__()
        self.tracer = AxisTracer()
        self.sites: dict[str, SiteNode] = {}
        self.arguments: dict[str, SiteNode] = {}

    def __enter__(self) -> Any:
        self.tracer.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.tracer.__exit__(*error)

    def argument(self, name: str, array: Array) -> Array:
        """Its copy has memory of its own, whatever table it was cut from."""
        numbered = Numbered.of(ARGUMENT + name, len(ARGUMENT) + len(name.partition("[")[0]))
        node = self.arguments[name] = _node(numbered, ARGUMENT + name, shape_of(array))
        if isinstance(array, Tensor):
            array = array.detach().clone()
            self._declare(array, node)
        return array

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or not hasattr(msg["fn"], "event_shape"):
            return
        name, kind, tracer = msg["name"], kind_of(msg), self.tracer
        if kind in LATENT:
            msg["value"] = torch.as_tensor(msg["value"]).clone()
        entries = Entries.of(msg)
        is_factor = isinstance(entries.base, Unit)
        ties = 0 if is_factor else len(entries.base.event_shape)
        # A hidden Markov model leaves its length to the value.
        event = entries.value.shape if entries.value.dim() >= ties else entries.base.event_shape
        shape = (*entries.shape, *event[len(event) - ties :])
        node, events = _node(Numbered.of(name), name, shape), entries.summed + ties
        if kind in LATENT:
            self._declare(entries.value, node)
        elif not is_factor:
            self._join(entries.value, node.dims)
        terms = entries.value if kind == "deterministic" else entries.log_prob()
        self._join(terms, node.dims[: len(shape) - ties] if terms is not entries.value else ())
        reading = tracer.read(terms)
        # A latent value in Python, as in ``means[z]``, may have steered all that follows.
        steering = {s: picks for s, picks in tracer.read_into_python.items() if not _is_data(s)}
        picks = {axis: ends for each in steering.values() for axis, ends in each.items()}
        for axis, turn in zip(node.loops, node.turns, strict=True):
            tracer.classes.meet(axis, turn, {**picks, **reading.picks})
        for plate in msg["cond_indep_stack"]:
            if not plate.vectorized:
                tracer.classes.meet(("plate", plate.name), plate.counter, _own_turns(node))
            elif events - plate.dim <= len(shape):
                tracer.classes.join(("plate", plate.name), node.dims[plate.dim - events])
        self.sites[name] = replace(
            node,
            kind="deterministic" if kind == "factor" and not is_factor else kind,
            events=events,
            ties=ties,
            plates=tuple((plate.name, plate.dim) for plate in msg["cond_indep_stack"]),
            follows_data=any(map(_is_data, reading.sources)),
            parents=reading.sources.union(steering),
            given=tracer.read(entries.value).sources if kind == "observed" else frozenset(),
        )

    def structure(self) -> Structure:
        classes, numbers = self.tracer.classes, dict[Hashable, int]()
        classes.settle()
        self._place_unseen_arguments()

        def number(axis: Hashable) -> int:
            return numbers.setdefault(classes.find(axis), len(numbers))

        def numbered(nodes: dict[str, SiteNode]) -> dict[str, SiteNode]:
            return {
                name: replace(n, loops=(*map(number, n.loops),), dims=(*map(number, n.dims),))
                for name, n in nodes.items()
            }

        plates = {name for site in self.sites.values() for name, _ in site.plates}
        axes = {name: number(("plate", name)) for name in sorted(plates)}
        return Structure(numbered(self.sites), numbered(self.arguments), axes)

    def _place_unseen_arguments(self) -> None:
        """Only its size tells of an array that reached the sites outside torch, or not at all."""
        classes, turns = self.tracer.classes, turns_by_family(self.sites)
        seen = {classes.find(axis) for site in self.sites.values() for axis in site.axes}
        by_size: dict[int, dict[Hashable, None]] = defaultdict(dict)
        for site in (each for each in self.sites.values() if each.kind in ("observed", "factor")):
            for axis, size in zip(
                site.axes, (*map(len, turns[site.family]), *site.shape), strict=True
            ):
                by_size[size][classes.find(axis)] = None
        for node in self.arguments.values():
            if node.shape and seen.isdisjoint(map(classes.find, node.axes)):
                used: set[Hashable] = set()
                for dim, size in zip(node.dims, node.shape, strict=True):
                    if (free := next((a for a in by_size[size] if a not in used), None)) is None:
                        break
                    classes.join(free, dim)
                    used.add(free)

    def _declare(self, tensor: Tensor, node: SiteNode) -> None:
        self.tracer.declare(tensor, node.family, _own_turns(node))
        self._join(tensor, node.dims)

    def _join(self, tensor: Tensor, axes: tuple[Hashable, ...]) -> None:
        for axis, dim in zip(axes[::-1], self.tracer.read(tensor).dims[::-1], strict=False):
            if dim:
                self.tracer.classes.join(axis, dim[0][1])


def _is_data(source: str) -> bool:
    return source == OUTSIDE or source.startswith(ARGUMENT)


def _node(numbered: Numbered, name: str, shape: tuple[int, ...]) -> SiteNode:
    loops = tuple(("loop", numbered.family, i) for i in range(len(numbered.turns)))
    return SiteNode(*numbered, loops, shape, tuple((name, d) for d in range(len(shape))))


def _own_turns(node: SiteNode) -> dict[Hashable, tuple[int, int]]:
    return {axis: (turn, turn) for axis, turn in zip(node.loops, node.turns, strict=True)}
