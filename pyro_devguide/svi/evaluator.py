"""An ELBO's loss with captured gradients, for a torch optimiser or Pyro's own ``SVI``."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_devguide import _pyro, rng
from pyro_devguide.capture import tiering
from pyro_devguide.elbo.capturable import Capturable
from pyro_devguide.svi.forks import drawing
from pyro_devguide.svi.objective import Objective, Unwatched
from pyro_devguide.svi.router import FailedRecording, Router

if TYPE_CHECKING:
    from pyro_devguide.capture.guards.watch import Slot
    from pyro_devguide.capture.record.noise import Held
    from pyro_devguide.svi.captured import Captured

_SEEDS_REMEMBERED = 64


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients a graph has already computed.

    ``rerun`` gives the loss eagerly, for a backward pass that is itself to be differentiated.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Any, rerun: Callable, *leaves: Tensor) -> Tensor:
        ctx.gradients, ctx.rerun, ctx.leaves = gradients, rerun, leaves
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple:
        if not torch.is_grad_enabled():
            return None, None, None, *(weight.to(g) * g for g in ctx.gradients)
        options = {"create_graph": True, "allow_unused": True}
        return None, None, None, *torch.autograd.grad(ctx.rerun(), ctx.leaves, weight, **options)


class Evaluator(Unwatched):
    """The router and graphs behind one ELBO's ``differentiable_loss``.

    One that was ``asked`` for captures at once, also under Pyro's ``SVI``, or else warns.
    """

    def __init__(self, asked: bool = False) -> None:
        self._asked = asked
        self._router = Router(tiering.CAPTURED_THROUGHOUT if asked else tiering.AUTO, not asked)
        self._seeds: set[int] = set()

    def __reduce__(self) -> tuple:
        return Evaluator, (self._asked,)

    def explain(self) -> str:
        return self._router.explain()

    def loss(
        self,
        elbo: Capturable,
        model: Callable,
        guide: Callable,
        args: tuple,
        kwargs: dict,
        eager: Callable | None = None,
    ) -> Any:
        """A tensor, or else what ``eager`` returns, which is ``elbo``'s eager loss by default."""
        plain = partial(elbo._eager_loss, model, guide, *args, **kwargs)
        run = partial(eager, model, guide, *args, **kwargs) if eager else plain
        # Pyro's SVI learns of the parameters through such a trace; any other handler needs more.
        handlers = [h for h in _pyro.HANDLERS if not (self._asked and _is_param_trace(h))]
        if not torch.is_grad_enabled() or (handlers and not self._asked):
            return run()
        loss = elbo._eager_loss
        if isinstance(model, partial) or isinstance(guide, partial):
            # Wrappers may be made anew for each call, so they are compared part by part.
            loss, args, model, guide = partial(_of_given, elbo), (model, guide, *args), bool, bool
        objective = partial(Objective, loss, model, guide, elbo)
        path = self._router.route(objective, args, kwargs, handlers, subject=(elbo, model, guide))
        if path is None:
            return self._eagerly(run)
        if isinstance(path, FailedRecording):
            return path.loss
        results, _ = path.step.run()
        if math.isnan(results[0].item()):
            with self._router.retrying(path):
                return run()
        _announce(path)
        pairs = path.gradients(results)
        rerun = partial(self._rerun, plain, path.step.inputs.drawn(), path.carried_values())
        path.assign(results)
        return _KnownGradients.apply(
            results[0], [g for _, g in pairs], rerun, *(leaf for leaf, _ in pairs)
        )

    def _eagerly(self, run: Callable) -> Any:
        """A graph draws other numbers from a seed, so a caller who repeats one must get none."""
        start = hash(rng.position())
        with self._router.working():
            loss = run()
        if not self._asked and hash(rng.position()) != start:
            if start in self._seeds:
                self._router.stop("calls are given the same seed")
            if len(self._seeds) < _SEEDS_REMEMBERED:
                self._seeds.add(start)
        return loss

    def _rerun(self, plain: Callable[[], Tensor], noise: Held, carried: list[Slot]) -> Tensor:
        self._router.stop("the loss is differentiated twice")
        for slot in carried:
            slot.put(slot.value)
        with drawing(noise):
            return plain()


def _of_given(elbo: Capturable, _model: Any, _guide: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return elbo._eager_loss(*args, **kwargs)


def _is_param_trace(handler: object) -> bool:
    return type(handler) is TraceMessenger and handler.param_only


def _announce(graph: Captured) -> None:
    """Show the enclosing traces the parameters that running the model would have."""
    for handler in takewhile(_is_param_trace, reversed(_pyro.HANDLERS)):  # Up to any block.
        for name, site in graph.sites.items():
            if name not in handler.trace:  # type: ignore[attr-defined]
                handler.trace.add_node(name, **site)  # type: ignore[attr-defined]


Capturable._new_evaluator = Evaluator
