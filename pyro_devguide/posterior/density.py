"""The public log density: a `Joint` that is built again whenever its model changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_median
from torch import Tensor

from pyro_devguide.calls import Program
from pyro_devguide.capture.record import frames
from pyro_devguide.data.sources import data_of
from pyro_devguide.errors import INVALID, CaptureWarning
from pyro_devguide.model.survey import Survey
from pyro_devguide.model.vectorized import elements_saved
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.joint import Joint
from pyro_devguide.rng import Streams, borrowed_generators
from pyro_devguide.threads import exclusively

_MOST_CAPTURES = 8


class LogDensity:
    """The log joint density of a model's latent sites and data, over one unconstrained vector.

    It includes the Jacobians of the constraints, so its exponential integrates to the evidence.
    Sites marked ``infer={"enumerate": "parallel"}`` are summed out, and subsampled plates count
    all their rows. It is ``-inf``, with a gradient of zero, wherever the model has no density.

    The model is captured once and need not broadcast. If it cannot be, it is run for each point,
    after one `CaptureWarning`. It can be copied, and pickled if the model can.

    Args:
        model: A Pyro model, called as ``model(*args, **kwargs)``.
        *args: Its arguments.
        kwargs: Its keyword arguments.

    Attributes:
        size: The length of the vector. It holds the sites in the order that the model draws them.
        dtype: The vector's dtype, which follows the data.
        device: The vector's device, which follows the data.

    Raises:
        ValueError: If a discrete site is not enumerated, or no latent site is continuous.

    Examples:
        >>> def coin(heads):
        ...     chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        ...     pyro.sample("heads", dist.Binomial(10, chance), obs=heads)
        >>> density = dg.LogDensity(coin, torch.tensor(3.0))
        >>> density.value_and_grad(density.unconstrain({"chance": 0.5}))
        (tensor(-3.5303), tensor([-2.]))
    """

    size: int
    dtype: torch.dtype
    device: torch.device

    def __init__(
        self, model: Callable[..., Any], /, *args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._source = model, (args, dict(kwargs or {}))
        self._captures, self._warned = 0, False
        self._trace()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy captures the model anew, since recordings and native code stay in a process."""
        model, (args, kwargs) = self._source
        return _rebuilt, (type(self), model, args, kwargs)

    @exclusively()
    def __call__(self, z: Tensor) -> Tensor:
        """Evaluate the density, by torch code that autograd can differentiate to any order.

        Args:
            z: A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Returns:
            The log density at each point, of shape ``()`` or ``(n,)``.
        """
        return self._ready_for(z)(z)

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the density and its gradient. On the CPU, repeated calls run as native code.

        Threads can then call it at the same time.

        Args:
            z: A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Returns:
            The log density at each point, and its gradient in the shape of ``z``.
        """
        joint, guards = self._traced
        if (direct := joint.direct) is not None and not guards.broken() and (found := direct(z)):
            return found
        with exclusively():
            joint = self._ready_for(z)
        return joint.value_and_grad(z)

    @exclusively()
    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """Map points to the values of the continuous latent sites.

        Args:
            z: A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Returns:
            Each site's value by name, with a first dimension of ``n`` if ``z`` has one.
        """
        joint = self._ready_for(z)
        values = joint.unpacker.constrain(joint.rows(z), joint.data.call)
        return values if z.dim() == 2 else {name: value[0] for name, value in values.items()}

    @exclusively()
    def unconstrain(self, sites: Mapping[str, Tensor | float]) -> Tensor:
        """Map the values of the continuous latent sites to points. It undoes `constrain`.

        Args:
            sites: A value for each site by name. All or none have a first dimension of ``n``.

        Returns:
            A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Raises:
            ValueError: If a site is unknown or missing, or its value has the wrong shape or lies
                outside its support.
        """
        joint = self._current()
        return joint.unpacker.unconstrain(sites, joint.data.call)

    @exclusively()
    def _trace(self) -> None:
        """Run the model, to lay out its sites and to find what Python state it depends on."""
        model, call = self._source
        with Streams(0)("density"), borrowed_generators():
            data = data_of(model, call, Streams(0))
            _check_sites(data.survey)
            joint = Joint(data, Request(), init_to_median)
            guards, effect = joint.watch(model, partial(_check_structure, joint))
        self._captures += 1
        if effect or self._captures > _MOST_CAPTURES:
            joint.give_up(effect or "what the model reads keeps changing")
        with suppress(*INVALID):  # Then the first point that raises no error is recorded.
            joint.runs.prepare([joint.start], next(iter(joint.parts())).tensors)
        self._traced = joint, guards  # As one, for threads that take no lock.
        self.size, self.dtype, self.device = joint.size, joint.dtype, joint.device

    def _current(self) -> Joint:
        joint, guards = self._traced
        if joint.recordable and guards.broken():
            self._trace()
            joint = self._traced[0]
        if not (joint.recordable or self._warned):
            self._warned = True
            message = f"The model is run for each point, because {joint.runs.obstacle}."
            warnings.warn(message, CaptureWarning, stacklevel=frames.user_level())
        return joint

    def _ready_for(self, z: Tensor) -> Joint:
        joint, size = self._current(), self.size
        if not isinstance(z, Tensor) or z.dim() not in (1, 2) or z.size(-1) != size or not len(z):
            found = f"shape {tuple(z.shape)}" if isinstance(z, Tensor) else f"a {type(z).__name__}"
            raise ValueError(
                f"z must be a tensor of shape ({size},) or (n, {size}), but got {found}. "
                f"The vector holds {joint.unpacker.contents()}."
            )
        return joint


def _check_sites(survey: Survey) -> None:
    if discrete := survey.names("discrete"):
        raise ValueError(
            f"Site {discrete[0]!r} is discrete, so it has no place in the vector. "
            f"{survey.way_to_sum_out(discrete[0])}."
        )
    if not survey.names("continuous"):
        raise ValueError("The model has no continuous latent site, so it has no vector.")


def _check_structure(joint: Joint) -> bool:
    """Raise for shapes that do not fit their plates, and count the elements of a run.

    False if the point ends the run early, so that guards must cover what it has not read.
    """
    point = joint.unpacker.start().requires_grad_()
    run = partial(joint.run, point, *next(iter(joint.parts())).tensors)
    lax = {"validate_distributions_pyro": False, "validate_distributions_torch": False}
    with (
        poutine.block(),
        pyro.settings.context(**lax),
        warnings.catch_warnings(action="ignore"),
        suppress(FloatingPointError, torch.linalg.LinAlgError),
    ):
        joint.elements += elements_saved(run)
        return True
    return False


def _rebuilt(kind: Any, model: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return kind(model, *args, kwargs=kwargs)
