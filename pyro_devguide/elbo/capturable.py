"""Lets an ELBO's ``differentiable_loss`` come from a captured graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor


class Capturable:
    """The base of an ELBO whose loss can come from a graph.

    Mixed in ahead of an ELBO, which defines ``_eager_loss``.
    """

    # Graphs belong to the layer above, which sets this.
    _new_evaluator: ClassVar[Callable[[], Any]]
    _eager_loss: Callable[..., Tensor]

    @cached_property
    def _evaluator(self) -> Any:
        return type(self)._new_evaluator()

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Tensor:
        """A scalar with the value and the gradient that ``loss_and_grads`` would give.

        In a long loop of calls it is captured, as the step of `SVI` is.
        """
        return self._evaluator.loss(self, model, guide, args, kwargs)

    def explain(self) -> str:
        """The path that ``differentiable_loss`` takes, and why."""
        return self._evaluator.explain()
