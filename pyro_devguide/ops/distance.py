"""``cdist``: its checks, its batch dimensions, and the gradient of a sparse side."""

import math
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.ops import kernels, operators
from pyro_devguide.ops.layouts import LAYOUTS, Side, as_gradient_of

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def cdist(a: Tensor, b: Tensor, *, squared: bool = False, masked: bool = False) -> Tensor:
    """Euclidean distances ``|a_i - b_j|`` between the rows of two sparse or dense matrices.

    Identical rows are exactly 0 apart, with a gradient of 0, and near-duplicates keep their
    digits. Work is done in blocks, so memory does not depend on the number of columns.

    Args:
        a: N x D; sparse COO, CSR or CSC, or dense with any leading batch dimensions.
        b: M x D, likewise, with the dtype and device of ``a``. Batch dimensions broadcast.
        squared: Return squared distances.
        masked: Keep a sparse side's gradient to its stored entries. By default it equals the
            dense gradient, so it fills every column that the other side uses.

    Returns:
        A dense tensor of shape ``(*batch, N, M)``.

    Examples:
        >>> a = torch.tensor([[3.0, 0.0], [0.0, 0.0]]).to_sparse()
        >>> dg.cdist(a, torch.tensor([[0.0, 4.0]])).tolist()
        [[5.0], [4.0]]
    """
    batch = _checked_batch_shape(a, b)
    (n, m), a_batch, b_batch = (a.shape[-2], b.shape[-2]), a.shape[:-2], b.shape[:-2]
    if not batch:
        return _matrix_distances(a, b, squared, masked)
    # A batch on one side is only more rows, and shares all the work on the other side.
    if math.prod(b_batch) == 1:
        return _matrix_distances(_as_rows(a), _as_rows(b), squared, masked).view(*batch, n, m)
    if math.prod(a_batch) == 1:
        result = _matrix_distances(_as_rows(a), _as_rows(b), squared, masked)
        return result.view(n, *batch, m).movedim(0, -2)
    a, b = a.expand(*batch, -1, -1).flatten(0, -3), b.expand(*batch, -1, -1).flatten(0, -3)
    if not len(a):
        return (a @ b.mT).view(*batch, n, m)  # Empty, and attached to both sides.
    results = [_matrix_distances(x, y, squared, masked) for x, y in zip(a, b, strict=True)]
    return torch.stack(results).view(*batch, n, m)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 2 else x


def _matrix_distances(a: Tensor, b: Tensor, squared: bool, masked: bool) -> Tensor:
    if torch.is_grad_enabled() and any(x.requires_grad and _is_sparse(x) for x in (a, b)):
        return _WithSparseGradient.apply(a, b, squared, masked)
    return operators.distances(Side.of(a), Side.of(b), _size(a, b), squared)


def _size(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    return a.shape[0], b.shape[0], a.shape[1]


def _is_sparse(x: Tensor) -> bool:
    return x.layout != torch.strided


class _WithSparseGradient(torch.autograd.Function):
    """Distances where a sparse side needs a gradient, which is itself sparse."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, squared: bool, masked: bool) -> Tensor:
        return operators.distances(Side.of(a), Side.of(b), _size(a, b), squared)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.squared, ctx.masked = inputs
        ctx.save_for_backward(a, b, output)
        ctx.set_materialize_grads(False)  # Zeros would still fill the gradient's whole pattern.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "cdist has no second derivatives while a sparse side requires a gradient. "
                "Detach the sparse side, or leave out create_graph=True."
            )
        a, b, result = ctx.saved_tensors
        upstream = kernels.Upstream(grad, result, ctx.squared)
        needs_a, needs_b, _, _ = ctx.needs_input_grad
        a_grad = _gradient(upstream, a, b, ctx.masked) if needs_a else None
        b_grad = _gradient(upstream.transposed(), b, a, ctx.masked) if needs_b else None
        return a_grad, b_grad, None, None

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], a: Tensor, b: Tensor, squared: bool, masked: bool
    ) -> tuple[Tensor, int]:
        a = a if in_dims[0] is None else a.movedim(in_dims[0], 0)
        b = b if in_dims[1] is None else b.movedim(in_dims[1], 0)
        return cdist(a, b, squared=squared, masked=masked), 0


def _gradient(upstream: kernels.Upstream, a: Tensor, b: Tensor, masked: bool) -> Tensor:
    x, y = Side.of(a).canonical(*a.shape), Side.of(b).canonical(*b.shape)
    if isinstance(x, Tensor):
        return kernels.dense_gradient(upstream, x, y).to(a.dtype)
    kernel = kernels.masked_gradient if masked else kernels.full_gradient
    return as_gradient_of(a, kernel(upstream, x, y))


def _checked_batch_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    _check_matrix("a", a)
    _check_matrix("b", b)
    shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"cdist needs the same number of columns on both sides, but {shapes}.")
    if a.dtype != b.dtype:
        raise ValueError(
            f"cdist needs one dtype, but a is {a.dtype} and b is {b.dtype}. "
            "Convert one of them, as in b.to(a.dtype)."
        )
    if a.device != b.device:
        raise ValueError(
            f"cdist needs one device, but a is on {a.device} and b is on {b.device}. "
            "Move one of them, as in b.to(a.device)."
        )
    depth = max(a.dim(), b.dim())
    a_batch, b_batch = ((1,) * (depth - x.dim()) + tuple(x.shape[:-2]) for x in (a, b))
    sizes = list(zip(a_batch, b_batch, strict=True))
    if any(p != q and 1 not in (p, q) for p, q in sizes):
        raise ValueError(f"cdist cannot broadcast the batch dimensions: {shapes}.")
    return tuple(q if p == 1 else p for p, q in sizes)


def _check_matrix(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"cdist needs torch tensors, but {name} is of type {type(x).__name__}.")
    if x.layout not in LAYOUTS:
        raise ValueError(
            f"cdist takes dense, COO, CSR and CSC tensors, but {name} has layout {x.layout}. "
            f"Convert it with {name}.to_sparse()."
        )
    if x.dtype not in _DTYPES:
        raise ValueError(
            f"cdist needs real floating-point numbers of 16 bits or more, but {name} is "
            f"{x.dtype}. Convert it, as in {name}.float()."
        )
    if x.dim() < 2 or (_is_sparse(x) and x.dim() > 2):
        raise ValueError(
            f"cdist needs a matrix of rows, but {name} has shape {tuple(x.shape)}. "
            "Only a dense side may have batch dimensions."
        )
    if _is_sparse(x) and x.dense_dim():
        raise ValueError(
            f"cdist needs both dimensions of a sparse matrix to be sparse, but {name} has a dense "
            f"one. Convert it with {name}.to_dense()."
        )
