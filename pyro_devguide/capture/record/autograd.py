"""What capture needs of autograd's private state: its hooks, and its count of nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor

nodes_made: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)
"""How many nodes autograd has made in this thread: a free measure of eager work."""


hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Both are None until a hook is first registered."""


def is_hooked(leaf: Tensor) -> bool:
    return any(hooks_of(leaf))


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
