"""Every private name of Pyro's that the package calls or reads, under a public one.

If a release of Pyro moves one, this is the file to change. Hooks that our subclasses override, such
as a guide's ``_setup_prototype`` or a handler's ``_pyro_sample``, stay with those classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyro
import torch
from pyro import __version__ as _VERSION
from pyro.infer.traceenum_elbo import _compute_dice_elbo as dice_elbo
from pyro.infer.traceenum_elbo import _compute_model_factors as model_factors
from pyro.nn import PyroModule
from pyro.ops import special
from pyro.optim import PyroOptim
from pyro.optim.dct_adam import _transform_forward as to_frequencies
from pyro.optim.dct_adam import _transform_inverse as from_frequencies
from pyro.optim.optim import _load_state_dict
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.messenger import Messenger, _context_wrap
from pyro.poutine.messenger import _bound_partial as BoundPartial
from pyro.poutine.runtime import _PYRO_STACK as HANDLERS
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

__all__ = [
    "HANDLERS",
    "BoundPartial",
    "dice_elbo",
    "from_frequencies",
    "model_factors",
    "to_frequencies",
]


def switches() -> tuple[bool, ...]:
    """The global settings that change what a model computes or checks."""
    return (
        pyro.infer.util._VALIDATION_ENABLED,
        pyro.poutine.util._VALIDATION_ENABLED,
        pyro.nn.module._MODULE_LOCAL_PARAMS,
    )


def peel(fn: Any) -> tuple[list[Messenger], Any]:
    """Split ``handler(handler(inner))`` into its handlers, outermost first, and ``inner``."""
    handlers = []
    while isinstance(fn, BoundPartial) and getattr(fn.func, "func", None) is _context_wrap:
        handler, fn = fn.func.args  # type: ignore[attr-defined]
        handlers.append(handler)
    return handlers, fn


def hides_all(handler: Messenger) -> bool:
    """Whether it is a plain ``poutine.block()``, which shuts out the handlers around it."""
    plain: Any = BlockMessenger().hide_fn
    rule: Any = handler.hide_fn if type(handler) is BlockMessenger else None
    return type(rule) is partial and (rule.func, rule.args) == (plain.func, plain.args)


def plates_resized(resize: Callable[[str, Any], Any]) -> AbstractContextManager[None]:
    """Within this block, a plate's ``subsample_size`` is ``resize(name, subsample_size)``."""
    return _plates_given(lambda name, size, part, *rest: (name, size, resize(name, part), *rest))


def plates_on(device: torch.device) -> AbstractContextManager[None]:
    """Within this block, plates make their indices there, as Pyro 1.9.2's do by themselves."""

    def placed(name: str, size: Any, part: Any, given: Any, cuda: Any, own: Any) -> tuple:
        return name, size, part, given, cuda, device if own is None and cuda is None else own

    return _plates_given(placed) if _VERSION.startswith("1.9.1") else nullcontext()


@contextmanager
def _plates_given(edit: Callable[..., tuple]) -> Iterator[None]:
    """Replaces plates' one entry point, since they check what a handler returns against it."""
    original = vars(SubsampleMessenger)["_subsample"]

    def subsample(*arguments: Any) -> Any:
        return original(*edit(*arguments))

    SubsampleMessenger._subsample = staticmethod(subsample)  # type: ignore
    try:
        yield
    finally:
        SubsampleMessenger._subsample = original  # type: ignore[method-assign]


@contextmanager
def plain_safe_log() -> Iterator[None]:
    """Within this block, ``safe_log`` is made of plain operators, which a recording can keep.

    Hidden Markov models use it. Its custom gradient only keeps that at zero finite.
    """

    def log(x: Tensor) -> Tensor:
        return x.clamp(min=torch.finfo(x.dtype).tiny).log().where(x != 0, -torch.inf)

    original, special._SafeLog = special._SafeLog, SimpleNamespace(apply=log)  # type: ignore
    try:
        yield
    finally:
        special._SafeLog = original  # type: ignore[misc]


def packed_dims(factor: Any) -> str:
    """The letters that name the dimensions of one of `model_factors`."""
    return factor._pyro_dims


def pack(factor: Tensor, dims: str) -> Tensor:
    """Name a tensor's dimensions with letters, for Pyro's contractions."""
    factor._pyro_dims = dims  # type: ignore[attr-defined]
    return factor


def enumerated_dims(site: Any) -> dict[int, int]:
    """The number of the enumerated variable in each dimension of a site's log density."""
    return site["infer"].get("_dim_to_id", {})


def mask_of(masked: Any) -> Tensor | bool:
    return masked._mask


def is_custom_init(value: Any) -> bool:
    """Whether a starting value is the user's, and not an ``init_loc_fn``'s fallback."""
    return getattr(value, "_pyro_custom_init", True)


def mark_init(value: Any, is_custom: bool) -> None:
    value._pyro_custom_init = is_custom


# The param store


def stored_tensors() -> dict[str, Tensor]:
    """The store's own table of unconstrained tensors."""
    return pyro.get_param_store()._params


def put_param(name: str, unconstrained: Tensor, constraint: Any) -> None:
    """Store this very tensor, where ``store[name] = value`` would make another."""
    store = pyro.get_param_store()
    if name in store:
        store._param_to_name.pop(store._params[name], None)
    store._params[name], store._constraints[name] = unconstrained, constraint
    store._param_to_name[unconstrained] = name


def pop_param(name: str) -> tuple[Tensor, Any]:
    store = pyro.get_param_store()
    store._param_to_name.pop(store._params[name], None)
    return store._params.pop(name), store._constraints.pop(name)


# Modules


def prefix_of(module: PyroModule) -> str:
    """What the store's names for a module's parameters begin with."""
    return module._pyro_name and module._pyro_name + "."


def declared_params(module: PyroModule) -> dict[str, tuple[Any, int | None]]:
    """The constraint and ``event_dim`` of each ``PyroParam``."""
    return vars(module).get("_pyro_params", {})  # There is none while it is being built.


@contextmanager
def outside_calls(module: PyroModule) -> Iterator[None]:
    """As if no call of ``module`` were open, so that new parameters bypass the store."""
    context = module._pyro_context
    active, context.active = context.active, 0
    try:
        yield
    finally:
        context.active = active


# Optimisers


def optimizer_of(parameter: Tensor, optim: PyroOptim) -> Any:
    """The torch optimiser of one parameter, set up if need be as by a first step."""
    if parameter not in optim.optim_objs:
        optimizer = optim.optim_objs[parameter] = optim._get_optim(parameter)
        optim.grad_clip[parameter] = optim._get_grad_clip(parameter)  # type: ignore[arg-type]
        name = pyro.get_param_store().param_name(parameter)
        if (saved := waiting_states(optim).pop(name, None)) is not None:
            _load_state_dict(optimizer, saved)
    return unscheduled(optim.optim_objs[parameter])


def unscheduled(entry: Any) -> Any:
    """The torch optimiser for an entry of ``optim_objs``, which may be its scheduler."""
    return getattr(entry, "optimizer", entry)


def dct_dim(parameter: Tensor) -> int | None:
    """The dimension of time, along which ``DCTAdam`` also steps in the frequency domain."""
    return getattr(parameter, "_pyro_dct_dim", None)


def subsamples(parameter: Tensor) -> dict:
    """The indices that plates last took of a parameter, which ``DCTAdam`` may ask for."""
    return getattr(parameter, "_pyro_subsample", {})


def clip_args_of(parameter: Tensor, optim: PyroOptim) -> dict:
    return optim._get_grad_clip_args(parameter) or {}  # type: ignore[arg-type]


def waiting_states(optim: PyroOptim) -> dict:
    """States that were loaded, for parameters that have taken no step since."""
    return optim._state_waiting_to_be_consumed


def keep_run(mcmc: Any, samples: dict[str, Tensor], by_chain: list[dict], call: Any) -> None:
    """Leave an ``MCMC`` as its own ``run`` would, which is also what ArviZ reads."""
    vars(mcmc).update(_samples=samples, _diagnostics=by_chain, _args=call[0], _kwargs=call[1])


def set_step_size(kernel: Any, step_size: float) -> None:
    kernel._adapter.step_size = step_size


def is_handled_by_samplers(error: Exception) -> bool:
    return any(handles(error) for handles in pyro.ops.integrator._EXCEPTION_HANDLERS.values())


def show_state(kernel: Any, params: dict[str, Tensor], potential: Tensor) -> None:
    """Where the hooks of Pyro's own examples look for it."""
    vars(kernel).update(_z_last=params, _potential_energy_last=potential)
