"""The gradient hooks on a parameter, which a recording must not run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor


def is_hooked(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


@contextmanager
def hooks_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    held = [(hooks, hooks.copy()) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for hooks, _ in held:
        hooks.clear()  # In place, since autograd holds the same dict.
    try:
        yield
    finally:
        for hooks, entries in held:
            hooks.update(entries)
