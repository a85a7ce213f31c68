"""A guide's first run of its model: it chooses their place, and lays out the latent sites."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container
from contextlib import nullcontext
from typing import Any, NamedTuple

from pyro import poutine
from pyro.ops.tensor_utils import periodic_repeat
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch.distributions import Transform

from pyro_devguide._pyro import peel
from pyro_devguide.guides.machinery.names import Keys
from pyro_devguide.model.dependence import sources_of_bounds
from pyro_devguide.model.dry_run import PlacedCall
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.model.initial import is_enumerated
from pyro_devguide.model.layout import DATA, Layout, Site
from pyro_devguide.model.supports import has_bounds, snapshot
from pyro_devguide.model.survey import Plate, Surveyor
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import Request, gather, settle
from pyro_devguide.placement.evidence import rewrap, signature
from pyro_devguide.placement.place import Place, map_tensors, tensors_in


class Prototype(NamedTuple):
    """One run of a model."""

    trace: Trace
    plates: dict[str, Plate]
    names: set[str]


def trace_prototype(
    model: Callable[..., Any],
    hide_fn: Callable[[Any], bool],
    args: Any,
    kwargs: Any,
    choice: Request | Ambient,
) -> tuple[Ambient, Prototype]:
    """Trace the sites that ``hide_fn`` leaves, in the given place or the best one that works."""
    handlers, inner = peel(model)

    def run(ambient: Ambient, witness: Messenger | None, whole: Container[str]) -> Any:
        surveyor = Surveyor()
        watched = rewrap([*handlers, surveyor], inner)
        with (
            full_plates(whole) if whole else nullcontext(),
            poutine.block(),
            poutine.trace() as tracer,
            poutine.block(hide_fn=hide_fn),
        ):
            ambient.run(watched, args, kwargs, witness)
        return tracer.trace, surveyor

    def trial(ambient: Ambient, witness: Messenger | None) -> Prototype:
        trace, surveyor = run(ambient, witness, ())
        plates = surveyor.plates
        # Each turn of a sequential plate has sites of its own, and all of them need parameters.
        skipping: dict[str, Plate] = {}
        while found := {
            name: plate
            for name, plate in surveyor.plates.items()
            if name in surveyor.sequential and plate.subsamples and name not in skipping
        }:
            for plate in found.values():
                if plate.explicit and plate.subsample_size != plate.size:
                    raise ValueError(
                        f"Sequential plate {plate.name!r} is given only some of its rows, so the "
                        "guide cannot see all of its sites. Call guide.initialize() first with "
                        "arguments for all rows, or use subsample_size=."
                    )
            skipping |= found
            trace, surveyor = run(ambient, None, skipping)
            plates = surveyor.plates | skipping
        return Prototype(trace, plates, surveyor.names)

    if isinstance(choice, Ambient):
        return choice, trial(choice, None)
    return settle(gather(inner, args, kwargs), choice, trial)


def lay_out(
    prototype: Prototype,
    call: PlacedCall,
    transform_for: Callable[[Any], Transform],
    keys: Keys,
    omit_enumerated: bool,
) -> Layout:
    """Build the layout of a prototype, and leave its trace detached and without omitted sites."""
    trace: Any = prototype.trace
    sites, enumerated = {}, []
    plates: dict[str, Plate] = {}
    for name, msg in list(trace.nodes.items()):
        msg["fn"] = map_tensors(lambda t: t.detach() if t.requires_grad else t, msg["fn"])
        msg["value"] = msg["value"].detach()
        if msg["is_observed"]:
            continue
        if omit_enumerated and is_enumerated(msg):
            enumerated.append(name)
            trace.remove_node(name)
            continue
        for frame in msg["cond_indep_stack"]:
            plate = prototype.plates.get(
                frame.name, Plate(frame.name, None, None, None, False, None)
            )
            if frame.name not in plates and (frame.vectorized or plate.subsamples):
                plates[frame.name] = dataclasses.replace(plate, dim=frame.dim)
        auxiliary = name + "_unconstrained"
        while auxiliary in prototype.names:
            auxiliary += "_"
        prototype.names.add(auxiliary)
        sites[name] = _site(msg, keys[name], auxiliary, plates, call.ambient, transform_for)
    layout = Layout(sites, plates, tuple(enumerated), signature(call.args, call.kwargs))
    return _with_dependence(layout, call)


def _site(
    msg: Any,
    key: str,
    auxiliary: str,
    plates: dict[str, Plate],
    ambient: Ambient,
    transform_for: Callable[[Any], Transform],
) -> Site:
    place = ambient.place_of(Place.of(msg["value"]))
    value = place.working.move(msg.pop("initial_value", msg["value"]))
    all_rows = msg.pop("initial_rows", None)
    support = transform = None
    try:
        support = snapshot(msg["fn"].support, place.working)
        transform = transform_for(support)
    except (NotImplementedError, AttributeError):
        pass  # Guides that need a transform say so; a list or a hand-written guide does not.
    bounded = transform is not None and has_bounds(support)
    if all_rows is not None and all(t.numel() == 1 for t in tensors_in(support)):
        value = place.working.move(all_rows)
    initial = value if transform is None else transform.inv(value)
    event_dim = getattr(msg["fn"], "event_dim", 0)
    unconstrained_event_dim = event_dim + initial.dim() - value.dim()
    if initial.dim() < unconstrained_event_dim + msg["value"].dim() - event_dim:
        initial = initial[(None,) * (msg["value"].dim() - value.dim())]
    frames = [frame for frame in msg["cond_indep_stack"] if frame.name in plates]
    for frame in frames:
        if frame.vectorized and (size := plates[frame.name].size) is not None:
            dim = frame.dim - unconstrained_event_dim
            if initial.dim() >= -dim and initial.size(dim) != size:
                initial = periodic_repeat(initial, size, dim)
    return Site(
        name=msg["name"],
        key=key,
        auxiliary=auxiliary,
        place=place,
        plates=tuple(plates[frame.name] for frame in frames if frame.vectorized),
        turns=tuple((frame.name, frame.counter - 1) for frame in frames if not frame.vectorized),
        event_dim=event_dim,
        support=support,
        transform=transform,
        initial=initial.contiguous(),
        unconstrained_event_dim=unconstrained_event_dim,
        first_value=place.move(msg["value"]),
        bounded=bounded,
    )


def _with_dependence(layout: Layout, call: PlacedCall) -> Layout:
    bounded = {name for name, site in layout.sites.items() if site.bounded}
    if not bounded:
        return layout
    with full_plates({name for name, plate in layout.plates.items() if plate.dim is None}):
        sources = sources_of_bounds(call, layout, bounded)
    sites = dict(layout.sites)
    for name, depends_on in sources.items():
        site = sites[name]
        has_rows = any(bound.numel() > 1 for bound in tensors_in(site.support))
        if has_rows and any(plate.subsamples for plate in site.plates):
            depends_on |= {DATA}
        sites[name] = dataclasses.replace(site, depends_on=depends_on)
    needs_arguments = any(site.depends_on for site in sites.values())
    arguments = (call.args, call.kwargs) if needs_arguments else None
    return dataclasses.replace(layout, sites=sites, arguments=arguments)
