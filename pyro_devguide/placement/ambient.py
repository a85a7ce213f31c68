"""Run a model so that its Python numbers become tensors in a chosen place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.overrides import TorchFunctionMode

from pyro_devguide import _pyro
from pyro_devguide._pyro import peel
from pyro_devguide.errors import raise_if_machine_fault
from pyro_devguide.placement.evidence import search
from pyro_devguide.placement.place import Place, PlacementError, is_half, map_tensors, tensors_in
from pyro_devguide.threads import exclusively

REQUESTED = "requested"
_UNUSUAL = (torch.float64, torch.float16, torch.bfloat16)
_MISMATCH = re.compile(
    r"same device|same dtype|scalar type|expected device|dtype .* (match|got)", re.I
)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make this torch's default for a while. Two threads must not restore each other's choice."""
    with exclusively():
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


@dataclass(frozen=True)
class Ambient:
    """The place of sites whose priors hold only Python numbers, and what chose it.

    A device or dtype whose source is ``REQUESTED`` applies to every latent site.
    """

    place: Place
    device_source: str = "default"
    dtype_source: str = "default"

    @property
    def forces_dtype(self) -> bool:
        # Half precision is never the default dtype, so only a cast can bring it about.
        return self.dtype_source == REQUESTED or is_half(self.place.dtype)

    @property
    def forces(self) -> bool:
        return self.forces_dtype or self.device_source == REQUESTED

    def place_of(self, own: Place) -> Place:
        """The place of a latent site whose prior is at ``own``."""
        device = self.place.device if self.device_source == REQUESTED else own.device
        cast = self.forces_dtype and own.dtype.is_floating_point
        return Place(device, self.place.dtype if cast else own.dtype)

    @contextmanager
    def defaults(self) -> Iterator[None]:
        """Make this torch's default place for a while."""
        device, dtype = self.place.working
        with ExitStack() as stack:
            if dtype != torch.get_default_dtype():
                stack.enter_context(default_dtype(dtype))
            if device != torch.get_default_device():
                stack.enter_context(device)
                stack.enter_context(_pyro.plates_on(device))
            yield

    def run(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        witness: Messenger | None = None,
    ) -> Any:
        """Call ``model`` in this place. ``witness`` sees every site, blocked or not."""
        default = Place.default()
        if witness is None and self.place == default and not self.forces:
            tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            if all(x.device == default.device and x.dtype not in _UNUSUAL for x in tensors):
                return model(*args, **kwargs)
        handlers, inner = peel(model)
        with ExitStack() as stack:
            stack.enter_context(self.defaults())
            placer = _Placer(self, inner, (args, kwargs))
            evidence = search(inner, args, kwargs)
            if any(is_half(place.dtype) for place in evidence.data | evidence.parameters):
                stack.enter_context(_HalfKernels())
            for prior in {id(prior): prior for prior in evidence.priors}.values():
                if _holds_only_numbers(prior):
                    placer.on_loan |= stack.enter_context(_relocated(prior, self.place.working))
            # Ours go inside the model's own handlers, to reach the sites that they block.
            for handler in (*handlers, witness, placer):
                if handler is not None:
                    stack.enter_context(handler)
            return inner(*args, **kwargs)


def _holds_only_numbers(prior: Any) -> bool:
    """Whether a prior built ahead of the call, such as a ``PyroSample``'s, came from floats."""
    return all(
        Place.of(tensor) == (torch.device("cpu"), torch.float32)
        and tensor.untyped_storage().nbytes() == tensor.element_size()  # One number, expanded.
        and not tensor.requires_grad
        for tensor in tensors_in(prior)
        if tensor.is_floating_point()
    )


@contextmanager
def _relocated(prior: Any, place: Place) -> Iterator[set[int]]:
    """Move a prior for a while, and yield the identities of the tensors lent to it."""
    # A handler could not do this: reparameterisers and Pyro's guides see a prior before it would.
    original = prior.__dict__
    prior.__dict__ = vars(map_tensors(place.move, prior))
    try:
        yield set() if vars(prior) is original else set(map(id, tensors_in(prior)))
    finally:
        prior.__dict__ = original


def is_being_placed() -> bool:
    """Whether a call further up the stack has already chosen the place."""
    return any(isinstance(handler, _Placer) for handler in _pyro.HANDLERS)


class _HalfKernels(TorchFunctionMode):
    """Computes in single precision what has no half-precision kernel, such as most samplers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except NotImplementedError:
            half = next((t.dtype for t in tensors_in(args) if is_half(t.dtype)), None)
            if half is None or getattr(func, "__name__", "").endswith("_"):
                raise
        wide = map_tensors(lambda tensor: Place.of(tensor).working.move(tensor), args)
        return map_tensors(lambda t: Place(t.device, half).move(t), func(*wide, **(kwargs or {})))


class _Placer(Messenger):
    """Moves priors to a requested place, and explains tensors that cannot meet."""

    def __init__(self, ambient: Ambient, model: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        self.ambient, self.model, self.arguments = ambient, model, arguments
        self.on_loan: set[int] = set()
        self.latest: dict[Place, str] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if self.on_loan:  # The trace outlives the loan, so it gets a copy of the prior.
            msg["fn"] = map_tensors(self._keep, msg["fn"])
            if "prior" in msg["infer"]:
                msg["infer"]["prior"] = map_tensors(self._keep, msg["infer"]["prior"])
        if self.ambient.forces and not msg["is_observed"] and not site_is_subsample(msg):
            msg["fn"] = map_tensors(self._force, msg["fn"])

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if id(tensor) in self.on_loan else tensor

    def _force(self, tensor: torch.Tensor) -> torch.Tensor:
        place = self.ambient.place_of(Place.of(tensor))
        return (place if place.dtype == tensor.dtype else place.working).move(tensor)

    def _pyro_post_sample(self, msg: Any) -> None:
        value = msg["value"]
        if site_is_subsample(msg) or not isinstance(value, torch.Tensor):
            return
        if not msg["is_observed"]:
            if is_half(self.ambient.place.dtype) and not msg["infer"].get("is_auxiliary"):
                value = msg["value"] = self.ambient.place_of(Place.of(value)).move(value)
            self.latest[Place.of(value)] = msg["name"]
        own = next(tensors_in(msg["fn"]), value)
        if own.device != value.device and msg["mask"] is not False:
            try:
                msg["fn"].log_prob(value)  # Scalars on the CPU may meet any device.
            except RuntimeError as error:
                raise_if_machine_fault(error)
                raise PlacementError(
                    f"At site {msg['name']!r} the distribution is on {Place.of(own)} but the value "
                    f"is on {Place.of(value)}. Move the data, or the guide with guide.to()."
                ) from error

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind is not RuntimeError or not _MISMATCH.search(str(error)):
            return
        evidence = search(self.arguments, self.model)
        data = {p for p in evidence.data | evidence.parameters if p.dtype.is_floating_point}
        if self.latest and len(data | self.latest.keys()) > 1:
            sites = ", ".join(f"site {name!r} is on {p}" for p, name in self.latest.items())
            others = " and ".join(sorted(map(str, data))) or str(self.ambient.place)
            raise PlacementError(
                f"The model mixes places: {sites}, and its data and parameters are on {others}. "
                "Build the prior from tensors in the right place, convert the value with .to(), "
                f"or move the guide with guide.to(). Torch said: {error}"
            ) from error
