"""Counts what the host asks of an accelerator, simulated or real."""

import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import simdevice


@contextmanager
def cuda_syncs():
    """Counts, by the block's end, the waits that torch knows of."""
    waits = Counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_sync_debug_mode("warn")  # Its first call warns that it is a prototype.
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.update(each.filename for each in caught if "called a synchronizing" in str(each.message))


@contextmanager
def counting(device):
    """Counts ``syncs``, and the ``captures`` and ``launches`` of graphs, by the block's end."""
    counts, graphs = Counter(), torch.get_device_module(device).CUDAGraph

    def counted(method, name):
        plain = getattr(graphs, method)
        return mock.patch.object(graphs, method, lambda g: (counts.update([name]), plain(g))[1])

    with (
        counted("replay", "launches"),
        counted("capture_end", "captures"),
        cuda_syncs() if device.type == "cuda" else simdevice.count_syncs() as waits,
    ):
        yield counts
    counts.update(["syncs"] * waits.total())


class Touching(TorchDispatchMode):
    """``operators`` are those that the host ran on the memory of ``tensors``, outside any graph."""

    def __init__(self, *tensors):
        super().__init__()
        self.operators, self._memory = [], {t.untyped_storage().data_ptr() for t in tensors}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        items = (item for each in args for item in (each if isinstance(each, list) else [each]))
        memory = {t.untyped_storage().data_ptr() for t in items if torch.is_tensor(t)}
        if not op.is_view and memory & self._memory:
            self.operators.append(op)
        return op(*args, **(kwargs or {}))
