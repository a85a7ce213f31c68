"""The kernels as opaque ``torch.library`` operators, so that a captured graph can hold them.

Each takes dense tensors and plain numbers, and its result's shape follows from theirs. Whatever
depends on values (coalescing, the choice of method, near pairs) happens inside. Only dense sides
get gradients here: a sparse side's gradient is itself sparse, which no graph can hold.

Every operator starts with the same arguments: two ``Side``s, then the size (N, M, columns).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.ops import kernels
from pyro_devguide.ops.layouts import Side
from pyro_devguide.ops.rows import Matrix

_OPERANDS = (
    "Tensor x, Tensor? x_rows, Tensor? x_columns, str x_layout, "
    "Tensor y, Tensor? y_rows, Tensor? y_columns, str y_layout, SymInt[] size"
)
_X, _Y, _SIZE, _GRAD, _DISTANCES = 0, 4, 8, 9, 10  # Positions among the arguments.

Gradients = tuple[Tensor | None, ...]


def distances(x: Side, y: Side, size: Sequence[int], squared: bool) -> Tensor:
    return torch.ops.pyro_devguide.cdist(*x, *y, size, squared)


def dense_gradient(x: Side, y: Side, size: Sequence[int], upstream: kernels.Upstream) -> Tensor:
    return torch.ops.pyro_devguide.cdist_backward(*x, *y, size, *upstream)


def _inner_products(x: Side, y: Side, size: Sequence[int]) -> Tensor:
    return torch.ops.pyro_devguide.inner_products(*x, *y, size)


def _canonical(args: Sequence[Any]) -> tuple[Matrix, Matrix]:
    n, m, width = args[_SIZE]
    return Side(*args[_X:_Y]).canonical(n, width), Side(*args[_Y:_SIZE]).canonical(m, width)


def _run_distances(*args: Any) -> Tensor:
    return kernels.distances(*_canonical(args), squared=args[-1], dtype=args[_X].dtype)


def _run_dense_gradient(*args: Any) -> Tensor:
    x, y = _canonical(args)
    if not isinstance(x, Tensor):
        raise ValueError("cdist_backward takes a dense x")
    grad, result, squared = args[_GRAD:]
    upstream = kernels.Upstream(grad.detach(), result.detach(), squared)
    return kernels.dense_gradient(upstream, x, y).to(args[_X].dtype)


def _run_inner_products(*args: Any) -> Tensor:
    return kernels.inner_products(*_canonical(args)).to(args[_X].dtype)


def _empty_pairs(*args: Any) -> Tensor:
    return args[_X].new_empty(args[_SIZE][:2])


def _empty_rows(*args: Any) -> Tensor:
    return args[_X].new_empty(args[_X].shape)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor, *, with_output: bool) -> None:
    ctx.plain = [None if isinstance(arg, Tensor) else arg for arg in inputs]
    tensors = [arg if isinstance(arg, Tensor) else None for arg in inputs]
    ctx.save_for_backward(*tensors, output if with_output else None)


def _restore(ctx: Any) -> tuple[Side, Side, list[Any]]:
    """The two sides, and the arguments after them followed by the result."""
    *tensors, output = ctx.saved_tensors
    args = [plain if t is None else t for t, plain in zip(tensors, ctx.plain, strict=True)]
    return Side(*args[_X:_Y]), Side(*args[_Y:_SIZE]), [*args[_SIZE:], output]


def _by_position(ctx: Any, gradients: dict[int, Tensor]) -> Gradients:
    return tuple(gradients.get(position) for position in range(len(ctx.plain)))


def _differentiate_distances(ctx: Any, grad: Tensor) -> Gradients:
    x, y, ((n, m, width), squared, result) = _restore(ctx)
    upstream = kernels.Upstream(grad, result, squared)
    gradients = {}
    if ctx.needs_input_grad[_X]:
        gradients[_X] = dense_gradient(x, y, (n, m, width), upstream)
    if ctx.needs_input_grad[_Y]:
        gradients[_Y] = dense_gradient(y, x, (m, n, width), upstream.transposed())
    return _by_position(ctx, gradients)


def _differentiate_gradient(ctx: Any, direction: Tensor) -> Gradients:
    """Differentiate ``sum_ij w_ij direction_i . (x_i - y_j)``, where ``w = grad / distance``."""
    x, y, (size, grad, result, squared, _) = _restore(ctx)
    along_x = (direction * x.values).sum(1, keepdim=True)
    along = along_x - _inner_products(Side.of(direction), y, size)
    scale = 2 if squared else result.reciprocal().masked_fill(result == 0, 0)
    weights = grad * scale
    gradients = {_GRAD: along * scale, _X: weights.sum(1, keepdim=True) * direction}
    if not squared:
        gradients[_DISTANCES] = -gradients[_GRAD] * weights
    if ctx.needs_input_grad[_Y]:
        gradients[_Y] = -weights.T @ direction
    return _by_position(ctx, gradients)


def _refuse_third_derivative(ctx: Any, grad: Tensor) -> Gradients:
    raise NotImplementedError("cdist has first and second derivatives, but no third")


def _vmap(
    name: str, info: Any, in_dims: Sequence[Any], *arguments: Any
) -> tuple[Tensor, int | None]:
    """Fold a batch of dense matrices into one tall matrix where possible, or else loop."""
    operator, batch = getattr(torch.ops.pyro_devguide, name), info.batch_size
    mapped = {position for position, dim in enumerate(in_dims) if isinstance(dim, int)}
    args = [
        arg.movedim(in_dims[position], 0) if position in mapped else arg
        for position, arg in enumerate(arguments)
    ]
    n, m, width = args[_SIZE]
    is_backward = name == "cdist_backward"
    follow_x = {_X, _GRAD, _DISTANCES} if is_backward else {_X}
    if mapped <= follow_x and Side(*args[_X:_Y]).layout == "dense":
        for position in follow_x:
            args[position] = args[position].expand(batch, -1, -1).flatten(0, 1)
        args[_SIZE] = batch * n, m, width
        return operator(*args).unflatten(0, (batch, n)), 0
    if mapped == {_Y} and Side(*args[_Y:_SIZE]).layout == "dense" and not is_backward:
        args[_Y], args[_SIZE] = args[_Y].flatten(0, 1), (n, batch * m, width)
        return operator(*args).unflatten(1, (batch, m)), 1
    results = [
        operator(*(arg[k] if position in mapped else arg for position, arg in enumerate(args)))
        for k in range(batch)
    ]
    return torch.stack(results), 0


def _register(
    name: str,
    options: str,
    run: Callable[..., Tensor],
    empty: Callable[..., Tensor],
    differentiate: Callable[..., Gradients],
) -> None:
    # Not torch.library.custom_op, whose first call spends over a second importing Dynamo.
    qualified = f"pyro_devguide::{name}"
    torch.library.define(
        qualified, f"({_OPERANDS}{options}) -> Tensor", tags=torch.Tag.cudagraph_unsafe
    )
    torch.library.impl(qualified, "default", run)
    torch.library.impl(qualified, "meta", empty)  # register_fake would scan every loaded module.
    torch.library.register_vmap(qualified, partial(_vmap, name))
    save = partial(_save, with_output=name == "cdist")
    torch.library.register_autograd(qualified, differentiate, setup_context=save)


_register("cdist", ", bool squared", _run_distances, _empty_pairs, _differentiate_distances)
_register(
    "cdist_backward",
    ", Tensor grad, Tensor distances, bool squared",
    _run_dense_gradient,
    _empty_rows,
    _differentiate_gradient,
)
_register("inner_products", "", _run_inner_products, _empty_pairs, _refuse_third_derivative)
