"""Takes a GPU's fused operators apart into the plain ones that torch uses on the CPU.

The fused ones cannot be batched, draw their noise unseen, or change their arguments without
saying so. They are replaced above autograd, so that their backward passes are plain too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * (kept / (1 - p) if p < 1 else kept), kept != 0


def _gates(products: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    return (products if bias is None else products + bias).chunk(3, 1)


def _gru_cell(
    inputs: Tensor,
    hiddens: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    outer, inner = _gates(inputs, input_bias), _gates(hiddens, hidden_bias)
    reset, update = (outer[0] + inner[0]).sigmoid(), (outer[1] + inner[1]).sigmoid()
    new = (outer[2] + reset * inner[2]).tanh()
    return new + update * (state - new), state.new_empty(0)


def _lstm_cell(
    inputs: Tensor, hiddens: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    total = sum((bias for bias in biases if bias is not None), inputs + hiddens)
    admit, keep, new, emit = total.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _cudnn_batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *torch.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


def _without_cudnn(op: Any, *args: Any) -> Any:
    """A recurrent layer then runs cell by cell."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
    finally:
        torch._C._set_cudnn_enabled(enabled)


_PLAIN: dict[Any, Any] = {
    aten.native_dropout.default: _dropout,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.miopen_batch_norm.default: torch.native_batch_norm,
}
_LAYERS = {
    op: partial(_without_cudnn, op)
    for layer in (aten.gru, aten.lstm, aten.rnn_tanh, aten.rnn_relu)
    for op in (layer.input, layer.data)
}
_active: list[torch.library.Library] = []


@contextmanager
def unfused() -> Iterator[None]:
    """The replacements hold for the whole process, but only during the outermost such block."""
    if _active:
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    _active.append(library)
    try:
        for op, plain in _PLAIN.items():
            library.impl(op, plain, "AutogradCPU")
        if accelerator := torch.accelerator.current_accelerator():
            key = f"Autograd{torch._C._dispatch_key_for_device(accelerator.type)}"
            for op, plain in (_PLAIN | _LAYERS).items():
                library.impl(op, plain, key)
        yield
    finally:
        _active.pop()._destroy()
