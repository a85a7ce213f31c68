"""ELBOs that are captured from their first call, also under Pyro's own ``SVI``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pyro.infer
from torch import Tensor

from pyro_devguide.elbo import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro_devguide.svi.evaluator import Evaluator


class Jit:
    """The base of an ELBO that is captured from its first call.

    Mixed in ahead of an ELBO.
    """

    _new_evaluator: Any = partial(Evaluator, asked=True)

    def loss_and_grads(
        self: Any, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Any:
        """Estimate the loss and add its gradient to each parameter's ``.grad``."""
        eager = super().loss_and_grads  # type: ignore[misc]
        loss = self._evaluator.loss(self, model, guide, args, kwargs, eager)
        if not isinstance(loss, Tensor):
            return loss
        if loss.requires_grad:
            loss.backward()
        return loss.item()


class JitTrace_ELBO(Jit, Trace_ELBO):
    """`Trace_ELBO` with captured gradients.

    It serves Pyro's own ``SVI`` and torch's optimisers, from the first call.

    Examples:
        >>> elbo, optim = dg.JitTrace_ELBO(), pyro.optim.Adam({"lr": 0.1})
        >>> loss = pyro.infer.SVI(model, dg.AutoNormal(model), optim, elbo).step(y)
        >>> "captured" in elbo.explain()
        True
    """


class JitTraceGraph_ELBO(Jit, TraceGraph_ELBO):
    """`TraceGraph_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""


class JitTraceMeanField_ELBO(Jit, TraceMeanField_ELBO):
    """`TraceMeanField_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""


class JitTraceEnum_ELBO(Jit, TraceEnum_ELBO):
    """`TraceEnum_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""


# As bases, Pyro's would put their torch.jit code ahead of the plain ELBOs'.
for _ours in Jit.__subclasses__():
    getattr(pyro.infer, _ours.__name__).register(_ours)
