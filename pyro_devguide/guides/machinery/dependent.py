"""The base of guides that Pyro builds from the dependencies between sites."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger

from pyro_devguide.guides.machinery.names import Keys
from pyro_devguide.guides.machinery.transforming import TransformingGuide
from pyro_devguide.model.dry_run import StandIn
from pyro_devguide.model.handlers import full_plates
from pyro_devguide.placement.ambient import Ambient


class DependentGuide(TransformingGuide):
    """Shows Pyro's set-up code a simpler model than the real one.

    In that model every latent site is real-valued, covers its whole plates, and is called by its
    key. Pyro then creates the parameters under its usual names, and supports, rows and places
    are left to `TransformingGuide`. It comes after Pyro's class among a family's bases.
    """

    _real_trace: Any
    _original_model: Any

    def _keys(self, names: Any) -> Keys:
        clashes = {name for name in names if name.endswith("_aux")}
        self._site_keys = Keys(reserved={name.removesuffix("_aux") for name in clashes})
        return self._site_keys

    @contextmanager
    def _simplified(self) -> Iterator[None]:
        """Surrounds Pyro's ``_setup_prototype``, which calls the one below."""
        try:
            with warnings.catch_warnings():
                # Pyro's dependency tracer forks every generator, of which torch warns.
                warnings.filterwarnings("ignore", ".*fork_rng")
                yield
        finally:
            self.prototype_trace = vars(self).pop("_real_trace", None)
            self._original_model = None

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        if not self._layout.sites:
            raise RuntimeError(f"{type(self).__name__} found no latent variables in the model.")
        self._create_in(Ambient(self._layout.place))
        self._real_trace, simple = self.prototype_trace, Trace()
        for name, site in self._real_trace.nodes.items():
            key = self._site_keys[name]
            simple.add_node(key, **self._simple_site(site) | {"name": key})
        self.prototype_trace, self._original_model = simple, (self._keyed_model,)

    def _simple_site(self, msg: Any) -> dict[str, Any]:
        layout = self._layout
        frames = tuple(
            frame._replace(size=size, full_size=size)
            for frame in msg["cond_indep_stack"]
            if frame.vectorized
            for known in [layout.plates.get(frame.name)]
            for size in [known.size if known and known.size else frame.size]
        )
        if (site := layout.sites.get(msg["name"])) is not None:
            value, event_dim = site.initial.clone(), site.unconstrained_event_dim
        else:
            shape = [1] * max((-frame.dim for frame in frames), default=0)
            for frame in frames:
                shape[frame.dim] = frame.size
            event_shape = msg["fn"].event_shape
            value, event_dim = torch.zeros(()).expand((*shape, *event_shape)), len(event_shape)
        fn = dist.Normal(value, 1.0, validate_args=False).to_event(event_dim)
        return msg | {"fn": fn, "value": value, "cond_indep_stack": frames}

    def _keyed_model(self, *args: Any, **kwargs: Any) -> None:
        layout = self._layout
        sequential = {name for name, plate in layout.plates.items() if plate.dim is None}
        with full_plates(sequential), _Renamer(self._site_keys, self._real_trace):
            self._call_of(args, kwargs).run(StandIn(layout))


class _Renamer(Messenger):
    """Passes on the sites of a trace, under their keys, and hides all other sample sites."""

    def __init__(self, keys: Keys, trace: Trace) -> None:
        super().__init__()
        self.keys, self.trace = keys, trace

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.trace:
            msg["name"] = self.keys[msg["name"]]
        elif not msg["is_observed"]:
            msg["stop"] = True
