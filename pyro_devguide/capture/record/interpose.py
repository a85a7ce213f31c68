"""Starts torch's function and dispatch modes mid-run, for the ELBO's dependence tracker."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import overrides

Hook = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class _Stack(NamedTuple):
    """One of torch's two stacks of modes."""

    modes: Callable[[], list[Any]]
    pop: Callable[[], Any]
    push: Callable[[Any], None]


try:
    from torch.utils import _python_dispatch as dispatch
    from torch.utils._device import DeviceContext

    _STACKS = (
        _Stack(
            overrides._get_current_function_mode_stack, overrides._pop_mode, overrides._push_mode
        ),
        _Stack(dispatch._get_current_dispatch_mode_stack, dispatch._pop_mode, dispatch._push_mode),
    )
except (ImportError, AttributeError):
    AVAILABLE = False
else:
    AVAILABLE = True

    class _OperatorMode(dispatch.TorchDispatchMode):
        """A dispatch mode that hands each call to a hook."""

        def __init__(self, hook: Hook) -> None:
            super().__init__()
            self.hook = hook

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping would import torch._dynamo, which takes seconds.

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.hook(op, args, kwargs or {})


class _FunctionMode(overrides.TorchFunctionMode):
    """A function mode that hands each call to a hook."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.hook(func, args, kwargs or {})


def is_alone() -> bool:
    """Whether ours are the only modes, so that hiding a call from all modes changes nothing."""
    stacks = torch._C._len_torch_dispatch_stack(), max(1, torch._C._len_torch_function_stack())
    return stacks == (1, 1) and not torch._C._are_functorch_transforms_active()


functions_unseen, operators_unseen = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator changes in place."""
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


@contextmanager
def interposer() -> Iterator[Callable[[Hook, Hook], None]]:
    """Yield ``start(on_function, on_operator)``, which hooks every call until this block ends.

    A hook gets ``(func, args, kwargs)`` and makes the call itself. Modes that were entered inside
    the block may be open at ``start`` and will close first, so ours go in underneath them.
    Where ``AVAILABLE`` is false, ``start`` does nothing.
    """
    if not AVAILABLE:
        yield lambda on_function, on_operator: None
        return
    outer = [mode for stack in _STACKS for mode in stack.modes()]

    def start(on_function: Hook, on_operator: Hook) -> None:
        if "torch._dynamo" in sys.modules:  # Or a compiled submodule would compile the hooks too.
            exits.enter_context(torch.compiler.set_stance("force_eager"))  # type: ignore[arg-type]
        ours: list[Any] = [_FunctionMode(on_function), _OperatorMode(on_operator)]
        for stack, mode in zip(_STACKS, ours, strict=True):
            # A device context keeps itself at the bottom, whenever it was entered.
            lifted = [
                stack.pop()
                for other in stack.modes()
                if other not in outer and not isinstance(other, DeviceContext)
            ]
            exits.enter_context(mode)
            for other in reversed(lifted):
                stack.push(other)

    with ExitStack() as exits:
        yield start
