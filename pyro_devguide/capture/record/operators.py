"""What the recorder may assume about each operator. Whatever is not known safe is refused."""

from __future__ import annotations

import enum
from functools import cache
from typing import Any, NamedTuple

import torch

from pyro_devguide.capture.ir.tape import CONCAT, Uncapturable
from pyro_devguide.capture.record import domains, noise

aten = torch.ops.aten


class OperatorKind(enum.IntEnum):
    """How the recorder treats an operator."""

    PURE = enum.auto()  # Its result follows from its arguments: it may be merged and folded.
    VIEW = enum.auto()
    FRESH = enum.auto()  # Wraps Python numbers or an array in a tensor.
    FILL = enum.auto()  # Returns one number everywhere.
    IN_PLACE = enum.auto()
    NOISE = enum.auto()  # Random, with a law that depends on no tensor.
    DRAW = enum.auto()  # Random, with a law that does.
    READ = enum.auto()  # Hands a value to Python, or raises depending on one.
    SIZED_BY_VALUE = enum.auto()
    IGNORED = enum.auto()


_NAMED = {
    OperatorKind.FILL: "empty empty_like empty_strided empty_permuted new_empty "
    "new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full "
    "scalar_tensor",
    OperatorKind.FRESH: "lift_fresh",
    OperatorKind.VIEW: "_unsafe_view unsafe_split unsafe_split_with_sizes",
    OperatorKind.READ: "_local_scalar_dense is_nonzero equal allclose _linalg_check_errors "
    "_assert_async",
    OperatorKind.IGNORED: "is_same_size is_coalesced _nnz sparse_dim dense_dim record_stream "
    "is_pinned _has_same_storage_numel _assert_tensor_metadata _fused_sdp_choice promote_types "
    "result_type can_cast",
}
_KIND_BY_NAME = {name: kind for kind, names in _NAMED.items() for name in names.split()}
_TRUSTED_NAMESPACES = {"aten", "prims", "pyro_devguide"}

SPARSE_PARTS = {
    getattr(aten, prefix + name).default
    for name, prefixes in (
        ("values", ("", "_")),
        ("indices", ("", "_", "crow_", "col_", "ccol_", "row_")),
    )
    for prefix in prefixes
}

LAZY_VIEWS = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}

# Operators that change running statistics without declaring it.
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}

# The same results under names that vmap and Inductor know.
_SYNONYMS = {
    aten._is_all_true.default: aten.all.default,
    aten._is_any_true.default: aten.any.default,
}

# Overloads that take tensors for numbers, so that sites with different numbers look alike.
_TENSOR_OVERLOADS = {
    **{
        overload: getattr(aten, name).Tensor
        for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
        for overload in (getattr(aten, name).Scalar, getattr(aten, name).Tensor)
    },
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Tensor,
    aten.pow.Scalar: aten.pow.Tensor_Tensor,
    aten.clamp_min.default: aten.clamp_min.Tensor,
    aten.clamp_max.default: aten.clamp_max.Tensor,
}
CHEAP_EXPONENTS = {-2, -1, -0.5, 0, 0.5, 1, 2, 3}

# Operators that take one index for each dimension.
INDEXED_BY_LIST = {aten.index, aten.index_put}


# vmap lacks good rules for these, but they treat a leading dimension as a batch by themselves.
BATCH_BY_THEMSELVES = {
    getattr(aten, name).default
    for name in (
        *("_standard_gamma", "_sample_dirichlet", "poisson", "binomial"),
        *("_standard_gamma_grad", "_dirichlet_grad"),
    )
}


class Traits(NamedTuple):
    """All that the recorder asks about an operator, found with one lookup."""

    kind: OperatorKind
    synonym: Any
    tensor_overload: Any
    domains: Any  # See `domains.rule_for`.
    reparameterised: bool


_traits: dict[int, Traits] = {}  # By id, since operators hash in Python.


def traits(op: Any) -> Traits:
    """Raises `Uncapturable` for an operator that a tape cannot hold."""
    if id(op) not in _traits:
        _traits[id(op)] = Traits(
            _kind(op),
            _SYNONYMS.get(op, op),
            _TENSOR_OVERLOADS.get(op),
            domains.rule_for(op),
            op in noise.REPARAMETERISED,
        )
    return _traits[id(op)]


def _kind(op: Any) -> OperatorKind:
    name, tags = op._opname, {tag.name for tag in op.tags}
    if op.namespace in ("profiler", "prim") or name.startswith("sym_"):
        return OperatorKind.IGNORED
    if op.namespace not in _TRUSTED_NAMESPACES:
        raise Uncapturable(f"the operator {op} is not known to be free of side effects")
    if name in _KIND_BY_NAME:
        return _KIND_BY_NAME[name]
    if op in noise.LAWS:
        return OperatorKind.NOISE
    if op._schema.is_mutable:
        if "inplace_view" in tags and name not in ("resize_", "resize_as_", "set_"):
            return OperatorKind.VIEW
        if "nondeterministic_seeded" not in tags and out_of_place(op) is not None:
            return OperatorKind.IN_PLACE
        raise Uncapturable(f"the operator {op} changes its arguments in a way that is not recorded")
    if op.is_view:
        return OperatorKind.VIEW
    if "nondeterministic_seeded" in tags or any(
        a.name == "generator" for a in op._schema.arguments
    ):
        return OperatorKind.DRAW
    if "data_dependent_output" in tags:
        raise Uncapturable(f"the operator {op} hands a tensor's value to Python")
    if "dynamic_output_shape" in tags and op is not aten.index.Tensor:
        return OperatorKind.SIZED_BY_VALUE
    return OperatorKind.PURE


@cache
def can_be_batched(op: Any) -> bool:
    """Without a rule vmap would loop, at a greater cost than separate calls."""
    return (
        op is CONCAT
        or op in BATCH_BY_THEMSELVES
        or any(
            torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
            for key in (
                "FuncTorchBatched",
                "FuncTorchBatchedDecomposition",
                "FuncTorchDynamicLayerFrontMode",
            )
        )
    )


@cache
def can_be_mapped(op: Any) -> bool:
    """vmap's own loop takes no lists of tensors, and returns nothing but tensors."""
    if can_be_batched(op):
        return True
    lists = any("List[" in str(a.type) and "Tensor" in str(a.type) for a in op._schema.arguments)
    return not lists and all(str(each.type) == "Tensor" for each in op._schema.returns)


@cache
def out_of_place(op: Any) -> Any:
    """The overload that returns what ``op`` writes into its first argument, if there is one."""
    first, *rest = op._schema.arguments
    name = op._opname
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    if not first.is_write or any(a.is_write for a in rest) or not hasattr(aten, name):
        return None
    wanted = [str(a.type) for a in op._schema.arguments]
    for overload in (getattr(getattr(aten, name), o) for o in getattr(aten, name).overloads()):
        if not overload._schema.is_mutable and wanted == [
            str(a.type) for a in overload._schema.arguments
        ]:
            return overload
    return None
