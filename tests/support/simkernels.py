"""Where CUDA's kernels differ from the CPU's. All of these take and return host tensors."""

import random
import re

import torch

aten = torch.ops.aten

# They read a status or a value on the host, though no tag says so.
WAITING = {"_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_matrix_exp", "histc", "mode"}
WAITING_FOR_VALUE = {"masked_fill_", "index_fill_"}  # If it is a tensor on the device.

# What the CPU raises where a CUDA kernel trips an assert.
ASSERTED = re.compile(
    "out of (bounds|range)|Poisson rate|between 0 and 1|probability tensor|Expected p_in"
)


def _as_tf32(x):
    """Keep 10 bits of the mantissa."""
    if x.dtype is not torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _product(op):
    return lambda a, b: op(_as_tf32(a), _as_tf32(b))


def _index_add(target, dim, index, source, **options):
    """Atomic additions land in no fixed order."""
    if index.numel() > 1 and not torch.are_deterministic_algorithms_enabled():
        order = torch.tensor(_scheduler.sample(range(len(index)), len(index)), device="cpu")
        index, source = index[order], source.index_select(dim, order)
    return aten.index_add.default(target, dim, index, source, **options)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_cell(inputs, hiddens, state, input_bias=None, hidden_bias=None):
    a, b = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    new = (a[2] + reset * b[2]).tanh()
    return keep * state + (1 - keep) * new, torch.cat([reset, keep, new, state, b[2]], 1)


def _gru_cell_backward(grad, workspace, has_bias):
    reset, keep, new, state, hidden = workspace.chunk(5, 1)
    to_new = grad * (1 - keep) * (1 - new * new)
    gates = [to_new * hidden * reset * (1 - reset), grad * (state - new) * keep * (1 - keep)]
    inputs, hiddens = torch.cat([*gates, to_new], 1), torch.cat([*gates, to_new * reset], 1)
    biases = (inputs.sum(0), hiddens.sum(0)) if has_bias else (None, None)
    return inputs, hiddens, grad * keep, *biases


def _lstm_cell(inputs, hiddens, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(to_state, to_cell, old, cell, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    to_state, to_cell = (torch.zeros_like(cell) if t is None else t for t in (to_state, to_cell))
    to_cell = to_cell + to_state * o * (1 - cell.tanh() ** 2)
    gates = [to_cell * g * i * (1 - i), to_cell * old * f * (1 - f), to_cell * i * (1 - g * g)]
    gates = torch.cat([*gates, to_state * cell.tanh() * o * (1 - o)], 1)
    return gates, to_cell * f, gates.sum(0) if has_bias else None


def _cudnn_batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device="cpu")


def _cudnn_batch_norm_backward(x, grad, weight, mean, variance, *rest):
    *saved, eps, _ = rest
    return aten.native_batch_norm_backward(
        grad, x, weight, mean, variance, *saved, True, eps, [True] * 3
    )


_scheduler = random.Random(0)
KERNELS = {
    "mm": _product(aten.mm.default),
    "bmm": _product(aten.bmm.default),
    "index_add": _index_add,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
}
