"""The new latent entries on which given values bear, as a vector, and runs of the model on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import pyro
import torch
from pyro.infer import infer_discrete
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.model.handlers import Values
from pyro_devguide.model.kinds import kind_of
from pyro_devguide.model.supports import bijection
from pyro_devguide.model.terms import Entries
from pyro_devguide.model.vectorized import Vectorized
from pyro_devguide.posterior.replicating import completed

_PIN = "dg.kept."
_RULED_OUT = -1e9  # Pyro's contractions subtract maxima, which must be finite.


class Unknowns:
    """Runs ``model`` for many draws at once. Each run takes the values of the ``kept`` sites.

    A *point* has the values of the sites ``names`` end to end, the continuous ones unconstrained.
    The *terms* are the log densities of their entries, and those of the ``evidence``.

    Args:
        kept: For each site that has a posterior, the entries that it covers.
    """

    def __init__(
        self,
        data: Data,
        model: Program,
        names: Sequence[str],
        evidence: Sequence[str],
        kept: Mapping[str, Tensor],
    ) -> None:
        self.data, self.model, self.kept = data, model, kept
        self.names, self.evidence = dict.fromkeys(names), dict.fromkeys(evidence)
        self.layout: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self.term_counts: dict[str, int] = {}
        runner = partial(Vectorized, recordable=data.recordable)
        self.from_prior = runner(partial(self._from_prior, False), independent=True)
        """Gives a point and its terms."""
        self.scattered = runner(partial(self._from_prior, True), independent=True)
        """The same, but all the values of a finite site are equally likely."""
        self.at = runner(self._at, independent=False)
        """Takes a point first. Gives its terms, and each site's value."""
        self.enumerating = runner(self._enumerating, independent=True)
        """Takes a point first. Gives it with the enumerated sites drawn, given all the rest."""

    def _from_prior(self, evenly: bool, *held: Tensor) -> list[Tensor]:
        run = self._run(_Run(self, held, {}, evenly=evenly))
        self.layout = {name: (free.shape, free.dtype) for name, free in run.free.items()}
        self.term_counts = {name: terms.numel() for name, terms in run.terms.items()}
        return [_joined(run.free), _joined(run.terms)]

    def _at(self, point: Tensor, *held: Tensor) -> list[Tensor]:
        run = self._run(_Run(self, held, self._split(point)))
        return [_joined(run.terms).to(point), *(run.values[name] for name in self.layout)]

    def _enumerating(self, point: Tensor, *held: Tensor) -> list[Tensor]:
        survey, (args, kwargs), free = self.data.survey, self.data.call, self._split(point)
        run = _Enumeration(
            self, held, {n: v for n, v in free.items() if survey.sites[n].kind != "enumerated"}
        )
        infer_discrete(run(self.model), -1 - survey.plate_nesting)(*args, **kwargs)
        return [_joined(free | run.values).to(point)]

    def _run(self, run: _Run) -> _Run:
        with run, pyro.validation_enabled(False):  # One block's bad point must not void the others.
            self.model(*self.data.call[0], **self.data.call[1])
        return run

    def _split(self, point: Tensor) -> Values:
        parts = point.split([shape.numel() for shape, _ in self.layout.values()])
        pairs = zip(self.layout.items(), parts, strict=True)
        return {name: part.reshape(shape).to(dtype) for (name, (shape, dtype)), part in pairs}


def _joined(values: Values) -> Tensor:
    dtype = reduce(torch.promote_types, {each.dtype for each in values.values()}, torch.float32)
    return torch.cat([each.reshape(-1).to(dtype) for each in values.values()])


class _Run(Messenger):
    """Gives the unknown sites their ``free`` values or draws them, and keeps the ``terms``."""

    def __init__(
        self, unknowns: Unknowns, held: Sequence[Tensor], free: Values, evenly: bool = False
    ) -> None:
        super().__init__()
        self.unknowns, self.held = unknowns, dict(zip(unknowns.kept, held, strict=True))
        self.free, self.evenly = free, evenly
        self.values, self.terms = Values(), Values()

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if name not in self.unknowns.names:
            value = self.held.get(name)
        elif name in self.free:
            value = _transform(msg)(self.free[name]) if _is_smooth(msg) else self.free[name]
            value = self._with_kept(name, value)
        elif self.evenly and fn.has_enumerate_support:
            support = fn.enumerate_support(expand=False).flatten(0, len(fn.batch_shape))
            value = support[torch.randint(len(support), fn.batch_shape, device=support.device)]
            value = self._with_kept(name, value)
        else:
            value = self._drawn(name, fn)
        if value is not None:
            msg["value"], msg["done"] = value, "enumerate" in msg["infer"]

    def _pyro_post_sample(self, msg: Any) -> None:
        name, value, log_jacobian = msg["name"], msg["value"], None
        if name in self.unknowns.names:
            self.values[name] = value
            if _is_smooth(msg):
                transform = _transform(msg)
                free = self.free[name] if name in self.free else transform.inv(value)
                log_jacobian, value = transform.log_abs_det_jacobian(free, value), free
            self.free.setdefault(name, value)
        elif name not in self.unknowns.evidence:
            return
        self.terms[name] = Entries.of(msg).log_prob(log_jacobian)

    def _drawn(self, name: str, fn: Any) -> Tensor | None:
        is_partly_kept = name in self.held
        return completed(fn, self.held[name], self.unknowns.kept[name]) if is_partly_kept else None

    def _with_kept(self, name: str, value: Tensor) -> Tensor:
        if name not in self.held:
            return value
        return self.held[name].to(value).where(self.unknowns.kept[name].to(value.device), value)


class _Enumeration(_Run):
    """Leaves the sites with no ``free`` value to `infer_discrete`, and shows it only the terms."""

    def _pyro_sample(self, msg: Any) -> None:
        name, unknowns = msg["name"], self.unknowns
        is_shown = name in unknowns.names or name in unknowns.evidence or name.startswith(_PIN)
        if not (is_shown or site_is_subsample(msg)):
            msg["mask"] = False
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Any) -> None:
        name, value = msg["name"], msg["value"]
        if name in self.unknowns.names and name not in self.free:
            self.values[name] = value.expand(value.shape)
            if name in self.held:
                strays = (value != self.held[name]) & self.unknowns.kept[name].to(value.device)
                events = tuple(range(-len(msg["fn"].event_shape), 0))
                pyro.factor(_PIN + name, _RULED_OUT * (strays.any(events) if events else strays))

    def _drawn(self, name: str, fn: Any) -> None:
        return None


def _is_smooth(site: Any) -> bool:
    return kind_of(site) == "continuous"


def _transform(site: Any) -> Any:
    return bijection(Entries.unwrapped(site["fn"]).support)
