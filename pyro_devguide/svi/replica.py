"""One rank's part in a data-parallel step: its gradient, one all-reduce, and the update.

Nothing that is recorded talks to another rank, so each is free to record, audit, compile or run
eagerly when it must. Whatever happens to a rank's gradient, that rank joins the all-reduce.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyro
from pyro import poutine
from pyro.infer.util import torch_item, zero_grads
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Call
from pyro_devguide.parallel import Sharding
from pyro_devguide.parallel.draws import OWN, SHARED
from pyro_devguide.parallel.trial import parameters_in
from pyro_devguide.placement.choice import Request
from pyro_devguide.placement.wrappers import choose
from pyro_devguide.svi.exchange import Exchange, Tally
from pyro_devguide.svi.objective import Objective
from pyro_devguide.svi.router import FailedRecording, Router

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured


class Stepper(Protocol):
    """What a replica needs of an `SVI`."""

    model: Callable
    guide: Callable
    optim: PyroOptim
    loss_and_grads: Callable
    _router: Router

    def _objective(self) -> Objective: ...


class Contribution(NamedTuple):
    """A rank's weighted loss, the parameters that it used, and how to hand in their gradients."""

    loss: float
    parameters: dict[str, Tensor]
    hand_in: Callable[[Exchange], None]
    compiled: bool = False


@dataclass
class _State:
    """What a replica learns as it steps."""

    exchange: Exchange | None = None
    used: dict[str, Tensor] = field(default_factory=dict)  # By this rank, in the last step.
    used_by: weakref.WeakKeyDictionary = field(default_factory=weakref.WeakKeyDictionary)


@dataclass(frozen=True, eq=False)
class Replica:
    """Takes the steps of an `SVI` that shards a plate. Frozen, so that guards do not enter it."""

    sharding: Sharding
    may_capture: bool
    _state: _State = field(default_factory=_State)

    def __reduce__(self) -> tuple:
        return Replica, (self.sharding, self.may_capture)

    @property
    def exchange(self) -> Exchange:
        """There is one from the first step on."""
        return self._state.exchange  # type: ignore[return-value]

    def step(self, svi: Stepper, call: Call, needs_finite_loss: bool = False) -> float:
        """The loss over all the rows, or NaN if the step was skipped. Errors reach every rank."""
        state, team = self._state, self.sharding.team
        if state.exchange is None:
            self.adopt(svi, self.sharding.begin(svi.model, svi.guide, call))
        error, mine = None, Contribution(math.nan, state.used, lambda exchange: None)
        with self.sharding.draws.stepping():
            try:
                mine = self._contribute(svi, call)
            except Exception as caught:
                error = caught

        is_usual = mine.parameters is state.used or _same(mine.parameters, state.used)
        total = self._add_up(mine if is_usual else None, failed=error is not None)
        if total.failed:
            team.raise_any(error)
        if total.has_other_parameters:
            self.adopt(svi, mine.parameters)
            total = self._add_up(mine)
        state.used = mine.parameters
        if math.isnan(total.loss) or (needs_finite_loss and math.isinf(total.loss)):
            return math.nan
        # Compiled code rounds differently, so the ranks must change over at the same step.
        self.exchange.update(compile=total.compiled == team.size)
        return total.loss

    def explain(self) -> str:
        sharding, exchange = self.sharding, self._state.exchange
        text = f"Rank {sharding.team.rank} of {sharding.team.size} on plate {sharding.plate!r}"
        if exchange is None:
            return f"{text}."
        return (
            f"{text}: each step all-reduces {exchange.buffer.nbytes:,} bytes, and the optimiser "
            f"then runs {'as a graph of its own' if exchange.captures_update else 'eagerly'}."
        )

    def adopt(self, svi: Stepper, mine: Mapping[str, Tensor]) -> None:
        """Lay out the parameters that any rank uses. New ones take their values from rank 0."""
        state, team = self._state, self.sharding.team
        shapes = team.gather({name: tuple(p.shape) for name, p in mine.items()})
        known = {**dict(pyro.get_param_store().named_parameters()), **mine}
        with team.together():
            for rank, name, shape in ((r, *s) for r, of in enumerate(shapes) for s in of.items()):
                if name not in known or known[name].shape != shape:
                    raise ValueError(
                        f"Rank {rank} has a parameter {name!r} of shape {shape}, and rank "
                        f"{team.rank} does not. Create it before the first step, for all the rows."
                    )
        parameters = [known[name] for name in sorted({name for of in shapes for name in of})]
        earlier = set(state.exchange.parameters if state.exchange else ())
        team.copy_first(p for p in parameters if p not in earlier)
        trained = [p for p in parameters if p.requires_grad]
        if state.exchange is None or set(trained) != earlier:
            state.exchange = Exchange(team, trained, svi.optim, self.may_capture)
        state.used = _trained(mine)

    def _add_up(self, mine: Contribution | None, failed: bool = False) -> Tally:
        exchange = self.exchange
        if mine is None:
            return exchange.add_up(Tally(math.nan, has_other_parameters=True))
        mine.hand_in(exchange)
        return exchange.add_up(Tally(mine.loss, failed, compiled=mine.compiled))

    def _contribute(self, svi: Stepper, call: Call) -> Contribution:
        sharding, router = self.sharding, svi._router
        plan = sharding.plan(svi.model, svi.guide, call)
        weight = plan.share.weight

        def objective() -> Any:
            model, guide = sharding.wrap(svi.model, svi.guide)
            choose(model, guide, *call, Request())  # Its trial runs once, and not on the record.
            return svi._objective()._replace(model=model, guide=guide)

        router.graphs.may_fork = False  # The noise that chose a graph would differ between ranks.
        path = router.route(objective, *call, _pyro.HANDLERS)
        if isinstance(path, FailedRecording):
            return _from_autograd(path.backward(), path.sites, weight)
        if path is None:
            with router.working():
                return self._eagerly(svi, call, weight)

        # Samplers such as the gamma's draw inside the graph, where there is only one stream.
        sharding.draws.rewind(OWN if plan.draws_locally else SHARED)
        results, _ = path.step.run()
        if math.isnan(loss := results[0].item()):
            with router.retrying(path):
                return self._eagerly(svi, call, weight)
        if path.hooked:
            path.accumulate(results)
            return _from_autograd(loss, path.sites, weight)
        return Contribution(
            weight * loss,
            self._used_by(path),
            lambda exchange: exchange.take_results(path, results, weight),
            path.step.compiled,
        )

    def _eagerly(self, svi: Stepper, call: Call, weight: float) -> Contribution:
        self.sharding.draws.rewind(SHARED)
        with poutine.trace(param_only=True) as used:
            loss = svi.loss_and_grads(
                *self.sharding.wrap(svi.model, svi.guide), *call[0], **call[1]
            )
        return _from_autograd(torch_item(loss), used.trace.nodes, weight)

    def _used_by(self, graph: Captured) -> dict[str, Tensor]:
        known = self._state.used_by
        if graph not in known:
            known[graph] = _trained(parameters_in(graph.sites))
        return known[graph]


def _from_autograd(loss: float, sites: Mapping[str, Any], weight: float) -> Contribution:
    parameters = _trained(parameters_in(sites))
    gradients = {p: p.grad for p in parameters.values() if p.grad is not None}
    zero_grads(list(gradients))  # Pyro puts new tensors in their place.
    sums = [gradient.sum().isfinite().cpu() for gradient in gradients.values()]
    return Contribution(
        weight * loss if all(sums) else math.nan,
        parameters,
        lambda exchange: exchange.take_gradients(gradients, weight),
    )


def _trained(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: p for name, p in parameters.items() if p.requires_grad}


def _same(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return len(one) == len(other) and all(other.get(name) is p for name, p in one.items())
