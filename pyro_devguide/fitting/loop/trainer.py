"""The interface between the training loop and a guide, and its implementation for any guide."""

from __future__ import annotations

import functools
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoGuide, AutoLaplaceApproximation
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Program
from pyro_devguide.data.sources import Data
from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.errors import INVALID
from pyro_devguide.fitting.loop.parameters import stored
from pyro_devguide.model.vectorized import elements_saved
from pyro_devguide.placement.promotion import unpromoted
from pyro_devguide.posterior.draws import Sampler
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.watched import watched_owners
from pyro_devguide.rng import Streams

STEP_ELEMENTS = 2**17
"""Up to this much arithmetic a step's time is mostly overhead, so more particles are free."""


class Trainer(ABC):
    """A loss, the tensors that it trains, and ways to look at the guide that they define."""

    data: Data
    unbatched: Data
    """The data that `publish` gives with the guide."""
    guide: Any
    """The guide to hand back."""
    training_guide: Program
    loss: Any
    """With ``training_guide``, what ``SVI`` is given."""
    parameters: dict[str, Tensor]
    """The unconstrained tensors to train, by their names in the param store."""
    elements: int
    """About how many numbers one run of the model holds."""
    steady: frozenset[str] = frozenset()
    """Parameters whose rates must never be raised."""
    is_noncentred = False

    @abstractmethod
    def moments(self, streams: Streams) -> tuple[Tensor, Tensor]:
        """The guide's means and sds, with no noise that differs between calls."""

    @abstractmethod
    def weigh(self, count: int) -> tuple[Tensor, Tensor]:
        """Log importance weights against all the data, and some values of the same draws."""

    @abstractmethod
    def weighs_in_batches(self) -> bool:
        """Whether ``weigh`` runs from a recording, rather than a Python pass for each draw."""

    @abstractmethod
    def publish(self) -> Sampler:
        """Bring ``guide`` up to date, and return it with the data that it is called on."""

    def model_parameters(self) -> dict[str, Tensor]:
        return {n: self.parameters[n] for n in self.data.survey.parameters if n in self.parameters}

    def rates(self) -> dict[str, float]:
        """The first learning rate of each parameter."""
        return dict.fromkeys(self.parameters, 0.05) | dict.fromkeys(self.model_parameters(), 0.04)

    def begin(self) -> None:  # noqa: B027
        """Find a starting point."""

    def settle(self) -> None:  # noqa: B027
        """Called after each round, when the parameters are where the next will start."""

    def shrink(self) -> None:  # noqa: B027
        """Step back from where the model has no density."""

    def refine(self) -> None:  # noqa: B027
        """Improve on the average of stationary iterates, once training is over."""

    def weigh_widely(self, count: int) -> tuple[Tensor, Tensor] | None:
        """Like ``weigh``, but from draws that reach into tails which the guide's own miss."""
        return None

    def cut_sites(self) -> list[str]:
        """The sites whose gradient is known to miss some of their effect on the density."""
        return []

    def moment_sites(self) -> np.ndarray:
        """The site of each of the `moments`."""
        return watched_owners(self.data)

    def raise_fault(self) -> None:
        """Compute ordinary gradients, until one raises the error that names a site."""
        data, elbo = self.data, default_elbo(self.data.survey)
        parts = (part.tensors for part in data.parts())
        with pyro.validation_enabled(True), warnings.catch_warnings():
            warnings.filterwarnings("error", "The loss is", RuntimeWarning)
            try:
                for tensors in itertools.chain(parts, (data.next_part() for _ in range(100))):
                    with data.bind(tensors) as (args, kwargs):
                        elbo.loss_and_grads(data.model, self.training_guide, *args, **kwargs)
            except RuntimeWarning as infinite_loss:
                raise FloatingPointError(str(infinite_loss)) from None
            finally:
                for tensor in self.parameters.values():
                    tensor.grad = None

    def agree(self) -> None:
        """Start every rank from rank 0's values. A network is built before ``fit`` sets a seed."""
        store = dict(pyro.get_param_store().named_parameters())
        own = [store[name] for name in self.data.survey.parameters if name in store]
        self.data.team.copy_first([*self.parameters.values(), *own, *self._buffers().values()])

    def tensors(self) -> list[Tensor]:
        """All that another fit of the same model or guide might change."""
        store = _pyro.stored_tensors()
        found = [store[name] for name in self.data.survey.parameters if name in store]
        found += self.guide.parameters() if isinstance(self.guide, torch.nn.Module) else ()
        return [*found, *self.parameters.values(), *self._buffers().values()]

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Runs of the model in this block leave no mark, as they would on a batch norm's means."""
        kept = [(buffer, buffer.clone()) for buffer in self._buffers().values()]
        try:
            yield
        finally:
            for buffer, value in kept:
                buffer.data.copy_(value)

    def close(self) -> None:  # noqa: B027
        """Take what was only needed for training out of the param store."""

    def state_dict(self) -> dict[str, Any]:
        sites = self.data.survey.names("continuous")
        return {"parameters": dict(self.parameters), "buffers": self._buffers(), "sites": sites}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sites = self.data.survey.names("continuous")
        for was, now in itertools.zip_longest(state.get("sites", sites), sites):  # Not in 0.1's.
            if was != now and self._has_one_vector:
                raise ValueError(
                    f"The saved fit does not match this model: it has site {was!r} where the model "
                    f"now has {now!r}. Give the sites their old names and order, or fit again."
                )
        mine = {**self.parameters, **self._buffers()}
        saved = {**state["parameters"], **state["buffers"]}
        for name in sorted(mine.keys() | saved.keys()):
            was, now = (tuple(d[name].shape) if name in d else "absent" for d in (saved, mine))
            if was != now:
                raise ValueError(
                    f"The saved fit does not match this model, data and guide: {name!r} "
                    f"was {was} and is now {now}. Pass the arguments of the original call."
                )
        for name, tensor in mine.items():
            tensor.copy_(saved[name])

    @property
    def _has_one_vector(self) -> bool:
        """Whether the saved state knows sites by their order, and not by name."""
        return isinstance(self.guide, AutoContinuous)

    def _buffers(self) -> dict[str, Tensor]:
        """What training changes besides parameters, such as a batch norm's running means."""
        owners = {"model": unpromoted(self.data.user_model), "guide": self.guide}
        return {
            f"{role}.{name}": buffer
            for role, owner in owners.items()
            if isinstance(module := getattr(owner, "__self__", owner), torch.nn.Module)
            and not isinstance(module, AutoGuide)
            for name, buffer in module.named_buffers()
        }


class GuideTrainer(Trainer):
    """Trains any guide in its own parameters.

    Args:
        adapted: the guide as ``data.model`` needs it, if that differs.
    """

    def __init__(
        self,
        data: Data,
        guide: Program,
        elbo: Any,
        particles: int | None,
        adapted: Program | None = None,
    ) -> None:
        self.data, self.guide, self.training_guide = data, guide, adapted or guide
        self.unbatched = data
        initialise(self.training_guide, data)
        self.training_guide = data.promoted(self.training_guide)
        loss = functools.partial(default_elbo(data.survey).differentiable_loss, data.model)
        with poutine.block(), poutine.trace(param_only=True) as used:
            self.elements = elements_saved(
                lambda: loss(self.training_guide, *data.call[0], **data.call[1])
            )
        self.parameters = stored([*used.trace.nodes, *data.survey.parameters])
        if elbo is None:
            # Sequential particles are recorded one by one, so many sites leave room for few.
            affordable = min(STEP_ELEMENTS // self.elements, 200 // len(data.survey.sites), 8)
            elbo = default_elbo(data.survey, particles or (1 if data.noisy else max(affordable, 1)))
        self.loss = choosing_rows(data, elbo)
        self.sampler = Sampler(data, self.training_guide, self.elements)

    def moments(self, streams: Streams) -> tuple[Tensor, Tensor]:
        with streams("moments"):
            draws = self.sampler.watched(256)
        mean = draws.mean(0)
        return mean, (draws - mean).square().mean(0).sqrt() * (draws != draws[0]).any(0)

    def weigh(self, count: int) -> tuple[Tensor, Tensor]:
        return self.sampler.weigh(count)

    def weighs_in_batches(self) -> bool:
        return self.sampler.weighs_in_batches()

    def publish(self) -> Sampler:
        if isinstance(self.guide, AutoLaplaceApproximation):
            with suppress(*INVALID):  # Short of a mode there is no such Gaussian.
                gaussian = self.guide.laplace_approximation(*self.data.call[0], **self.data.call[1])
                self.sampler = Sampler(self.data, self.data.promoted(gaussian), self.elements)
        return self.sampler


def initialise(guide: Any, data: Data) -> None:
    """Create a guide's parameters."""
    with poutine.block(), pyro.validation_enabled(False):
        getattr(guide, "initialize", guide)(*data.call[0], **data.call[1])


def choosing_rows(data: Data, elbo: Any) -> Any:
    """Have ``data`` choose each step's rows, where the estimator allows it."""
    if not data.plates or not isinstance(elbo, (SurrogateELBO, TraceEnum_ELBO)):
        return elbo
    return functools.partial(_loss_on_next_part, data, elbo.differentiable_loss)


def _loss_on_next_part(
    data: Data, loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    with data.bind(data.next_part()):
        return loss(*args, **kwargs)
