"""The base of all guides that run ahead of their model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.infer.autoguide.initialization import InitMessenger

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Program
from pyro_devguide.guides.machinery import prototype, summaries, unplaced
from pyro_devguide.guides.machinery.lifecycle import Device, DType, Lifecycle
from pyro_devguide.guides.machinery.moving import Conversion
from pyro_devguide.guides.machinery.names import Keys
from pyro_devguide.guides.machinery.plates import by_name, check_sizes, recreate
from pyro_devguide.guides.machinery.summaries import Levels
from pyro_devguide.model import dry_run
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.initial import Initializer
from pyro_devguide.model.rows import Rows, draws_own_rows, read_rows, with_all_rows
from pyro_devguide.model.supports import bijection
from pyro_devguide.model.survey import Plate
from pyro_devguide.placement.ambient import Ambient
from pyro_devguide.placement.choice import FAULTS, Request
from pyro_devguide.placement.evidence import rewrap, signature
from pyro_devguide.placement.place import Place, map_tensors
from pyro_devguide.placement.wrappers import choose
from pyro_devguide.rng import seed_rng


class AutoGuide(Lifecycle, autoguide.AutoGuide):
    """The base of guides that run ahead of their model, placed where its tensors or data are.

    Args:
        model: A Pyro model.
        create_plates: Returns the guide's plates, given the model's arguments. Without it the
            guide takes the rows that the model takes.
        device: Puts every latent site on this device, whatever the model and data say.
        dtype: Gives every continuous latent site this dtype. For half precision the parameters
            stay in ``float32``.

    Examples:
        >>> guide = dg.AutoNormal(model).initialize(y.double())
        >>> guide.placements()["mean"].dtype
        torch.float64
    """

    _layout: Any = None
    _transform_for: Any = staticmethod(bijection)
    _omits_enumerated = True
    _takes_all_rows = False
    _handover: unplaced.Handover | None = None
    _rewind_seed: int | None = None
    _drawn: Mapping[str, torch.Tensor] = {}
    """While a list of guides runs, what its earlier parts have drawn."""

    def __init__(
        self,
        model: Program,
        *,
        create_plates: Callable[..., Any] | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        handlers, inner = peel(model)
        if handlers and type(handlers[0]) is InitMessenger:
            model = rewrap([Initializer(handlers[0].init_fn), *handlers[1:]], inner)
        super().__init__(model, create_plates=create_plates)
        self._request = Request.parse(device, dtype)

    # Setting up

    def _set_up(self, args: Any, kwargs: Any) -> None:
        # A subclass's ``forward`` decides for itself whether it needs a prototype.
        if self._layout is None:
            self._ambient = None  # An earlier call may have chosen a place, and then failed.
            choice = self._choice()
            if isinstance(choice, Request):
                choice = choose(self._bare_model(), None, args, kwargs, choice)
            self._ambient = choice

    def _choice(self) -> Request | Ambient:
        master = self.master and self.master()
        inherited = getattr(master, "_ambient", None) if self._request == Request() else None
        return self._ambient or inherited or self._request

    def _bare_model(self) -> Program:
        """The model without the handler that gives its sites their starting values."""
        if self._model is None:
            raise RuntimeError(
                "This guide was saved without its model, and needs it now. Set guide.model = model."
            )
        handlers, inner = peel(self.model)
        return rewrap([h for h in handlers if not isinstance(h, InitMessenger)], inner)

    def _keys(self, names: Collection[str]) -> Keys:
        return Keys()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        hide_fn = self._prototype_hide_fn
        ambient, traced = prototype.trace_prototype(
            self.model, hide_fn, args, kwargs, self._choice()
        )
        call = dry_run.PlacedCall(self._bare_model(), ambient, args, kwargs)
        keys = self._keys(traced.names)
        layout = prototype.lay_out(traced, call, self._transform_for, keys, self._omits_enumerated)
        explicit = [name for name, plate in layout.plates.items() if plate.explicit]
        if explicit and self.master is None and self.create_plates is None:
            own_rows = draws_own_rows(call, layout, explicit)
            layout = dataclasses.replace(layout, draws_own_rows=own_rows)
        self._ambient, self._layout, self.prototype_trace = ambient, layout, traced.trace
        if self.master is not None:
            self.master()._check_prototype(self.prototype_trace)
        self._prototype_frames = {
            frame.name: frame
            for _, site in self.prototype_trace.iter_stochastic_nodes()
            for frame in site["cond_indep_stack"]
            if frame.vectorized
        }
        self._create_in(ambient)

    def _create_in(self, ambient: Ambient) -> None:
        """Make a place the default for the rest of the set-up, a subclass's part included."""
        if self._scope is not None:
            self._scope.enter_context(ambient.defaults())

    def _needs_model(self) -> bool:
        layout = self._layout
        return layout is not None and (
            layout.arguments is not None or any(p.subsamples for p in layout.plates.values())
        )

    def _places(self) -> dict[str, Place]:
        return {} if self._layout is None else {n: s.place for n, s in self._layout.sites.items()}

    def _move_sites(self, change: Conversion, place_of: Callable[[Place], Place]) -> None:
        if self._layout is not None:
            self._layout = self._layout.moved(change, place_of)
            self.prototype_trace = trace = self.prototype_trace.copy()
            for name, site in trace.nodes.items():
                trace.nodes[name] = map_tensors(change, site)

    # Drawing

    def _run(self, args: Any, kwargs: Any) -> Any:
        try:
            with self._mover(args, kwargs):
                return super()._run(args, kwargs)
        finally:
            if self._rewind_seed is not None:
                seed_rng([self._device()], self._rewind_seed)
                self._rewind_seed = None

    def _mover(self, args: Any, kwargs: Any) -> Any:
        """A handler that brings the draws to a model which cannot come to them."""
        is_internal = self._owner is None or self.master is not None or self._takes_all_rows
        if is_internal or self._layout is None or self._model is None or self._ambient.forces:
            return nullcontext()
        if self._ambient.place == Place.default() or not unplaced.awaits_unplaced_model():
            return nullcontext()
        if self._handover is None:
            call = self._call_of(args, kwargs)._replace(ambient=Ambient(Place.default()))
            self._handover = unplaced.find_handover(call, self._layout)
        return unplaced.MoveDraws(self._handover)

    def _call_of(self, args: Any, kwargs: Any) -> dry_run.PlacedCall:
        if not args and not kwargs and self._layout.arguments is not None:
            args, kwargs = self._layout.arguments
        return dry_run.PlacedCall(self._bare_model(), self._ambient, args, kwargs)

    def _create_plates(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.master is not None:
            if self.create_plates is not None:
                raise ValueError(
                    "Give create_plates to the AutoGuideList, not to one of its parts."
                )
            self.plates = self.master().plates
            return self.plates
        plates = {}
        if self.create_plates is not None and not self._takes_all_rows:
            plates = by_name(self.create_plates(*args, **kwargs))
        if self._layout is not None:
            wanted = [plate for name, plate in self._layout.plates.items() if name not in plates]
            rows = {} if self._takes_all_rows else self._rows(wanted, args, kwargs)
            check_sizes(wanted, rows)
            plates |= recreate(wanted, rows, self._layout)
        self.plates = plates
        return plates

    def _rows(self, wanted: list[Plate], args: Any, kwargs: Any) -> dict[str, Rows]:
        """Ask the model which rows it will take, unless the first call has already told."""
        layout = self._layout
        names = {plate.name for plate in wanted if plate.size is not None}
        if not names or self._model is None:
            return {}
        if layout.draws_own_rows:
            # The model must draw the same rows again, so the guide leaves the generator there.
            self._rewind_seed = int(torch.randint(2**62, (), device="cpu"))
        subsamples = any(plate.subsamples for plate in wanted)
        is_bare = not args and not kwargs and bool(layout.signature)
        if not (subsamples or is_bare or self._arguments_differ(args, kwargs, floats=False)):
            return {}
        call = dry_run.PlacedCall(self._bare_model(), self._ambient, args, kwargs)
        try:
            return read_rows(call, layout, names, self._rewind_seed)
        except FAULTS:
            if not is_bare and any(plate.explicit for plate in wanted):
                raise
            return {}  # Pyro's guides can be called with arguments that the model cannot.

    def _arguments_differ(self, args: Any, kwargs: Any, floats: bool) -> bool:
        if not (args or kwargs) or torch.jit.is_tracing():
            return False
        then, now = self._layout.signature, signature(args, kwargs)
        return len(then) != len(now) or any(
            old != new
            for old, new in zip(then, now, strict=True)
            if floats or not isinstance(new, float)
        )

    def quantiles(self, quantiles: Levels, *args: Any, **kwargs: Any) -> Values:
        """The marginal quantiles of each latent site, of shape ``(len(quantiles), *site shape)``.

        They cover all rows of subsampled plates. Where they come from draws they are the same in
        every call, and the global generator is left alone.
        """
        levels = summaries.parse_levels(quantiles)
        self._ready(args, kwargs)
        draws = self._draws(None, args, kwargs)
        return {name: summaries.empirical_quantiles(levels, d) for name, d in draws.items()}

    @contextmanager
    def _taking_all_rows(self) -> Iterator[None]:
        """Set ``create_plates`` and the model's choice of rows aside. Needs ``full_plates``."""
        master = self if self.master is None else self.master()
        before, master._takes_all_rows = getattr(master, "_takes_all_rows", False), True
        try:
            yield
        finally:
            master._takes_all_rows = before

    @contextmanager
    def _summarising(self) -> Iterator[None]:
        with summaries.summarising(self._ambient, self._places().values()), self._taking_all_rows():
            yield

    def _draws(self, names: Collection[str] | None, args: Any, kwargs: Any) -> Values:
        """Many draws of the named sites, or of all, over whole plates."""

        def draw() -> Values:
            if self.master is not None:
                self.master()._create_plates()
            with poutine.trace() as tracer:
                self(*args, **kwargs)
            sites = summaries.latent_sites(tracer.trace).items()
            return {name: site["value"] for name, site in sites if names is None or name in names}

        with self._summarising():
            if self._layout is None:
                return summaries.draw_many(draw, 1)
            args, kwargs = self._all_rows(args, kwargs)
            return summaries.draw_many(draw, self._layout.size, self._free_dim(args, kwargs))

    def _all_rows(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Arguments with which the model shows the supports of all rows."""
        explicit: set[str] = set()
        passed: set[str] = set()
        for site in self._layout.sites.values():
            around = {plate.name for plate in site.plates if plate.explicit}
            passed |= around
            if site.depends_on:  # A random support needs the draws of all sites before it.
                explicit |= passed if site.is_random else around
        if explicit:
            return with_all_rows(self._call_of(args, kwargs), self._layout, explicit)[2:]
        return args, kwargs

    def _free_dim(self, args: Any, kwargs: Any) -> int | None:
        """A dimension over which this guide can broadcast its draws, if it is known to."""
        return None
