"""A model's log joint density as a function of one unconstrained vector."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_median
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.guards.traced import guards_for
from pyro_devguide.capture.guards.watch import Guards
from pyro_devguide.capture.record import frames
from pyro_devguide.data.sources import Data, Part, data_of
from pyro_devguide.errors import INVALID, CaptureWarning
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.padding import padded
from pyro_devguide.posterior.unpacker import Unpacker
from pyro_devguide.posterior.vectorized import CHUNK_ELEMENTS, Vectorized, elements_saved, voided
from pyro_devguide.rng import Streams, borrowed_generators
from pyro_devguide.threads import exclusively

if TYPE_CHECKING:
    from pyro_devguide.capture.direct import Direct
    from pyro_devguide.capture.transforms import Map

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
    _elements: int  # About how many numbers one run holds.
    _direct: Direct | None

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
        points = self._rows(z)
        (values,) = self._summed(lambda part: self._on_part(points, part))
        possible = values > -math.inf
        if points.requires_grad:
            points.register_hook(lambda g: g if g is None else g.where(possible[:, None], 0))
        return values.where(possible, -math.inf).reshape(z.shape[:-1])

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate the density and its gradient. On the CPU, repeated calls run as native code.

        Threads can then call it at the same time.

        Args:
            z: A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Returns:
            The log density at each point, and its gradient in the shape of ``z``.
        """
        if self._direct is not None and (found := self._direct(z)) is not None:
            return found
        with exclusively():
            points = self._rows(z).detach()
            values, gradients = self._summed(
                lambda part: self._in_chunks(
                    lambda rows: self._runs.value_and_grad(rows, part),
                    points,
                    widths=[(), (self.size,)],
                )
            )
            if self._direct is None and (slopes := self._native_slopes()) is not None:
                from pyro_devguide.capture.direct import Direct

                self._direct = Direct(slopes, self._quick_check())
        possible = values > -math.inf
        values, gradients = values.where(possible, -math.inf), gradients.where(possible[:, None], 0)
        return values.reshape(z.shape[:-1]), gradients.reshape(z.shape)

    @exclusively()
    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """Map points to the values of the continuous latent sites.

        Args:
            z: A point of shape ``(size,)``, or several of shape ``(n, size)``.

        Returns:
            Each site's value by name, with a first dimension of ``n`` if ``z`` has one.
        """
        values = self._unpacker.constrain(self._rows(z), self._data.call)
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
        self._follow_changes()
        return self._unpacker.unconstrain(sites, self._data.call)

    def _couple(self, name: str, precision: Tensor) -> None:
        """See `Coordinates.couple`. The graph changes, so the model is captured again."""
        self._unpacker.coordinates.couple(name, precision)
        self._runs, self._direct = Vectorized(self._run, independent=False), None
        self._elements += len(precision) ** 3

    @exclusively()
    def _trace(self) -> None:
        """Run the model, to lay out its sites and to find what Python state it depends on."""
        model, call = self._source
        with Streams(0)("density"), borrowed_generators():
            data = data_of(model, call, Streams(0))
            if discrete := data.survey.names("discrete"):
                raise ValueError(
                    f"Site {discrete[0]!r} is discrete, so it has no place in the vector. "
                    f"{data.survey.way_to_sum_out(discrete[0])}."
                )
            if not data.survey.names("continuous"):
                raise ValueError("The model has no continuous latent site, so it has no vector.")
            data.model = padded(data)
            self._lay_out(data, Request(), init_to_median)
            self._guards, effect = self._watch(model, call, self._check_structure)
        self._captures += 1
        if effect or self._captures > _MOST_CAPTURES:
            self._runs.give_up(effect or "what the model reads keeps changing")
        with suppress(*INVALID):  # Then the first point that raises no error is recorded.
            self._runs.prepare([self._unpacker.start()], next(iter(self._parts())).tensors)

    def _watch(self, model: Program, call: Call, run: Callable) -> tuple[Guards, str | None]:
        """Guards on the Python state that the model can reach, and any side effect of ``run``."""
        roots = {"the model": model, "an argument": (*call[0], *call[1].values())}
        return guards_for(roots, run, partial(_identities, list(self._data.survey.parameters)))

    def _lay_out(self, data: Data, request: Request, init: Program) -> None:
        self._data, self._elbo = data, default_elbo(data.survey)
        self._unpacker = Unpacker.of(data, request, init)
        self._programs: tuple[Program, Program] = data.model, self._unpacker
        self._runs = Vectorized(self._run, independent=False, recordable=data.recordable)
        self._direct = None
        self._start = start = self._unpacker.start()
        self.size, self.dtype, self.device = len(start), start.dtype, start.device
        self._elements = self.size

    def _slopes(self) -> Map | None:
        """The value and gradient on all the data, if one captured function gives them."""
        first, *others = islice(self._parts(), 2)
        if others or first.tensors or first.weight != 1:
            return None
        return self._runs.mapped(self._start, (), with_slopes=True)

    def _native_slopes(self) -> Map | None:
        slopes = self._slopes()
        return slopes if slopes is not None and slopes.can_be_called else None

    def _quick_check(self) -> Callable[[], bool]:
        """Whether the model is as it was recorded, without the lock."""
        guards = self._guards
        return lambda: not guards.broken()

    def _check_structure(self) -> bool:
        """Raise for shapes that do not fit their plates. False if the point ends the run early."""
        point = self._unpacker.start().requires_grad_()
        run = partial(self._run, point, *next(iter(self._parts())).tensors)
        lax = {"validate_distributions_pyro": False, "validate_distributions_torch": False}
        with (
            poutine.block(),
            pyro.settings.context(**lax),
            warnings.catch_warnings(action="ignore"),
            suppress(FloatingPointError, torch.linalg.LinAlgError),
        ):
            self._elements += elements_saved(run)
            return True
        return False

    def _follow_changes(self) -> None:
        if self._runs.recordable and self._guards.broken():
            self._trace()
        if not (self._runs.recordable or self._warned):
            self._warned = True
            message = f"The model is run for each point, because {self._runs.obstacle}."
            warnings.warn(message, CaptureWarning, stacklevel=frames.user_level())

    def _rows(self, z: Tensor) -> Tensor:
        self._follow_changes()
        if (
            not isinstance(z, Tensor)
            or z.dim() not in (1, 2)
            or z.size(-1) != self.size
            or not z.numel()
        ):
            found = f"shape {tuple(z.shape)}" if isinstance(z, Tensor) else f"a {type(z).__name__}"
            raise ValueError(
                f"z must be a tensor of shape ({self.size},) or (n, {self.size}), but got {found}. "
                f"The vector holds {self._unpacker.contents()}."
            )
        return z.to(self.device, self.dtype).reshape(-1, self.size)

    def _parts(self) -> Iterable[Part]:
        return self._data.parts()

    def _summed(self, evaluate: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        totals: list[Any] = []
        for weight, part in self._parts():
            terms = [term if weight == 1 else weight * term for term in evaluate(part)]
            totals = [a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
        return totals

    def _on_part(self, points: Tensor, part: Sequence[Tensor]) -> list[Tensor]:
        """The density at each row, or NaN where validation fails."""

        def evaluate(rows: Tensor) -> list[Tensor]:
            (log_p, *_), valid = self._runs(len(rows), [rows], part)
            return [voided(log_p, valid)]

        return self._in_chunks(evaluate, points, [()])

    def _in_chunks(
        self, evaluate: Callable[[Tensor], Sequence[Tensor]], points: Tensor, widths: list[tuple]
    ) -> list[Tensor]:
        """Evaluate in bounded memory. A row that raises an error gets NaNs of ``widths``."""
        pending = [*reversed(points.split(max(1, CHUNK_ELEMENTS // self._elements)))]
        done: list[Sequence[Tensor]] = []
        while pending:
            rows = pending.pop()
            try:
                done.append(evaluate(rows))
            except INVALID:
                if len(rows) > 1:
                    pending += reversed(rows.chunk(2))
                else:  # As a function of the row, so that there is a gradient to take.
                    done.append([(rows.sum() * torch.nan).expand(1, *width) for width in widths])
        if len(done) == 1:
            return list(done[0])
        return [torch.cat([t.to(points.device) for t in each]) for each in zip(*done, strict=True)]

    def _at(self, point: Tensor, call: Call) -> Tensor:
        """One ordinary run of the model."""
        self._unpacker.point = point
        try:
            return -self._elbo.differentiable_loss(*self._programs, *call[0], **call[1])
        finally:
            self._unpacker.point = None

    def _run(self, point: Tensor, *part: Tensor) -> Sequence[Tensor]:
        with self._data.bind(part) as call:
            return [self._at(point, call)]


def _rebuilt(kind: Any, model: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return kind(model, *args, kwargs=kwargs)


def _identities(names: Sequence[str]) -> list[int]:
    stored = _pyro.stored_tensors()
    return [id(stored.get(name)) for name in names]
