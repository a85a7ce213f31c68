"""Posterior predictive draws, batched, on the data's device and dtype."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer.predictive import Predictive as PyrosPredictive
from pyro.poutine.util import prune_subsample_sites, site_is_subsample

from pyro_devguide import _pyro
from pyro_devguide.calls import Program
from pyro_devguide.capture.guards.watch import is_transformed
from pyro_devguide.guides.machinery.batched_draws import BatchedDraws, DrawRecipe
from pyro_devguide.model.handlers import Values, full_plates
from pyro_devguide.placement.evidence import search
from pyro_devguide.placement.wrappers import placed, placed_pair
from pyro_devguide.rng import private_rng

_FEWEST_BATCHED = 20  # Draws. Fewer take less time than a recording.


class Predictive(PyrosPredictive, metaclass=ABCMeta):  # `patched` cannot replace `type` itself.
    """Pyro's ``Predictive``, with the model run in the place of its guide or its data.

    Guide and model are recorded once, and all draws are made as a batch, whether or not the model
    broadcasts. What cannot be captured is drawn one by one, and `explain` says why.

    A plate that subsamples latent sites is taken whole: otherwise the guide and the model would
    each draw rows of their own.

    The arguments are Pyro's: ``model``, then ``posterior_samples`` or a ``guide`` for the latent
    sites, ``num_samples``, ``return_sites`` and ``parallel``.

    Examples:
        >>> dg.Predictive(model, guide=dg.AutoNormal(model), num_samples=50)(y)["y"].shape
        torch.Size([50, 3])
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return a dict of draws, each of shape ``(num_samples, ...)``."""
        if obstacle := self._reason_not_to_batch():
            self._batch.obstacle = obstacle
        elif (found := self._batch(self._draws(args, kwargs), self.num_samples)) is not None:
            return found
        with self._placed(args, kwargs) as programs:
            return self._stock(*programs, self.num_samples)(*args, **kwargs)

    def get_vectorized_trace(self, *args: Any, **kwargs: Any) -> Any:
        """Return one trace that holds all draws. The model must broadcast over them."""
        with self._placed(args, kwargs) as programs:
            return self._stock(*programs, self.num_samples).get_vectorized_trace(*args, **kwargs)

    def explain(self) -> str:
        """How the last call made its draws, and why."""
        if obstacle := self._batch.obstacle:
            return f"Draws are made as Pyro makes them, because {obstacle}."
        return "Draws are captured and batched."

    @cached_property
    def _batch(self) -> BatchedDraws:
        return BatchedDraws()

    def _reason_not_to_batch(self) -> str | None:
        if self.parallel:
            return "parallel=True was given"
        if _pyro.HANDLERS or is_transformed():
            return "the call is made under an effect handler, autocast or a transform"
        return "they are too few to pay" if self.num_samples < _FEWEST_BATCHED else None

    def _draws(self, args: Any, kwargs: Any) -> DrawRecipe:
        subsampled: set[str] = set()

        def first() -> Values:
            with self._placed(args, kwargs, subsampled) as programs:
                return self._stock(*programs, 1)(*args, **kwargs)

        def one(given: Values) -> Values:
            model, guide = self._programs()
            with _whole(subsampled), poutine.mask(mask=False):
                if guide is not None:
                    given = _values(guide, args, kwargs)
                return _values(poutine.condition(model, given), args, kwargs)

        sites = tuple(self.return_sites) if self.return_sites is not None else None
        roots = self.model, self.guide, args, tuple(kwargs.items()), sites, _pyro.switches()
        return DrawRecipe(one, first, roots, self.posterior_samples)

    def _stock(self, model: Program, guide: Program | None, count: int) -> PyrosPredictive:
        given = {name: rows[:count] for name, rows in self.posterior_samples.items()}
        return PyrosPredictive(model, given, guide, count, self.return_sites, self.parallel)

    def _programs(self) -> tuple[Program, Program | None]:
        if self.guide is None:
            # Wrapped this way, the draws count among the tensors that the model holds.
            return placed(partial(_run, (self.model, self.posterior_samples))), None
        return placed_pair(self.model, self.guide)

    @contextmanager
    def _placed(
        self, args: Any, kwargs: Any, subsampled: set[str] | None = None
    ) -> Iterator[tuple[Program, Program | None]]:
        """Yields model and guide. The plates that are taken whole are added to ``subsampled``."""
        model, guide = self._programs()
        subsampled = set() if subsampled is None else subsampled
        if guide is not None:
            subsampled |= _subsampled_plates(guide, args, kwargs)
        layout = getattr(self.guide, "_layout", None)
        if subsampled and layout is not None and layout.draws_own_rows:
            raise ValueError(
                f"The model picks its own rows for plate {min(subsampled)!r}, so they would "
                "not match the guide's draws. Pass the indices to it as an argument."
            )
        with _whole(subsampled):
            yield model, guide


def _whole(plates: set[str]) -> Any:
    return full_plates(plates) if plates else nullcontext()


def _run(held: tuple[Callable[..., Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return held[0](*args, **kwargs)


def _values(program: Program, args: Any, kwargs: Any) -> Values:
    sites: Any = prune_subsample_sites(poutine.trace(program).get_trace(*args, **kwargs)).nodes
    return {name: s["value"] for name, s in sites.items() if s["type"] in ("sample", "return")}


def _subsampled_plates(guide: Program, args: Any, kwargs: Any) -> set[str]:
    devices = (place.device for place in search(args, kwargs).data)
    with torch.no_grad(), poutine.block(), private_rng(*devices), poutine.mask(mask=False):
        trace = poutine.trace(guide).get_trace(*args, **kwargs)
    return {
        frame.name
        for _, site in trace.iter_stochastic_nodes()
        if not site_is_subsample(site)
        for frame in site["cond_indep_stack"]
        if frame.size != frame.full_size
    }
