"""For each kind of operator, which dimensions it joins and which of them its result has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from pyro_devguide.capture.axes.classes import AxisClasses, Dim, Reading

# The last dimensions, as for ``einsum``. Those before them are broadcast.
_SIGNATURES = {
    **dict.fromkeys(["mm", "bmm"], "ik,kj->ij"),
    **dict.fromkeys(["addmm", "baddbmm"], "ij,ik,kj->ij"),
    **dict.fromkeys(["dot", "vdot"], "k,k->"),
    **dict.fromkeys(["linalg_cholesky_ex", "linalg_inv_ex", "cholesky_inverse"], "ii->ii"),
    **dict.fromkeys(["linalg_solve_triangular", "_linalg_solve_ex"], "ii,ij->ij"),
    **dict.fromkeys(["searchsorted", "take"], "k,i->i"),
    **dict.fromkeys(["bucketize", "isin"], "i,k->i"),
    "mv": "ik,k->i",
    "addmv": "i,ik,k->i",
    "cholesky_solve": "ij,ii->ij",
    "_cdist_forward": "ik,jk->ij",
    "diag_embed": "i->ii",
}
_PADDINGS = ("constant_pad_nd", "reflection_pad", "replication_pad", "slice_scatter")


class BooleanIndex(Reading):
    """A boolean tensor. As an index it keeps the order of what it selects."""


def result_dims(
    classes: AxisClasses,
    name: str,
    arguments: Mapping[str, Any],
    operands: Sequence[Reading],
    shape: Sequence[int],
) -> list[Dim]:
    """The dimensions of a result of this ``shape``. ``arguments`` has readings for tensors."""
    if not operands:
        return []
    first, dim = operands[0], arguments.get("dim") or 0
    if name in _SIGNATURES:
        return _by_signature(classes, _SIGNATURES[name], operands)
    if name in ("cat", "stack"):
        return _laid_end_to_end(classes, operands, dim % len(shape), name == "stack")
    if name == "embedding":
        return _indexed(classes, first, operands[1:])
    if name.startswith(("index", "_index_put", "_unsafe_index")):
        indices = arguments.get("indices") or [None] * (dim % len(first.dims or [0])) + [
            operands[1]
        ]
        found = _indexed(classes, first, indices)
        written = arguments.get("values", arguments.get("source"))
        if written is None and name != "index_fill":
            return found
        _broadcast(classes, [found, written.dims if written else []])
        return first.dims
    if name == "gather" or name.startswith("scatter"):
        index = _broadcast(classes, [each.dims for each in operands[1:]])
        across = [() if d == dim % len(first.dims) else each for d, each in enumerate(first.dims)]
        found = _broadcast(classes, [index, across])
        return found if name == "gather" else first.dims
    if name in ("nonzero", "masked_select"):
        flat = tuple(part for d in _broadcast(classes, [o.dims for o in operands]) for part in d)
        return [flat, ()][: len(shape)]
    if name.startswith(_PADDINGS):
        return first.dims
    if name == "convolution":
        return [first.dims[0], (), *first.dims[2:]]
    if "dim" in arguments or "dims" in arguments:
        return _along(first, arguments.get("dim"), len(shape))
    if all(_broadcasts(each.shape, shape) for each in operands):
        return _broadcast(classes, [each.dims for each in operands])
    # An operator that is not known here most likely keeps a batch in front.
    kept: list[Dim] = []
    for size, own, each in zip(shape, first.shape, first.dims, strict=False):
        if size != own:
            break
        kept.append(each)
    return kept + [()] * (len(shape) - len(kept))


def _broadcasts(operand: Sequence[int], result: Sequence[int]) -> bool:
    pairs = zip_longest(reversed(operand), reversed(result))
    return all(own is None or (size is not None and own in (1, size)) for own, size in pairs)


def _broadcast(classes: AxisClasses, operands: Sequence[Sequence[Dim]]) -> list[Dim]:
    columns = zip_longest(*map(reversed, operands), fillvalue=())
    return [classes.joined(*column) for column in columns][::-1]


def _by_signature(classes: AxisClasses, signature: str, operands: Sequence[Reading]) -> list[Dim]:
    inputs, output = signature.split("->")
    lettered: dict[str, Dim] = {}
    batches = []
    for letters, operand in zip(inputs.split(","), operands, strict=False):
        batches.append(operand.dims[: -len(letters)])
        for letter, dim in zip(reversed(letters), reversed(operand.dims), strict=False):
            lettered[letter] = classes.joined(lettered.get(letter, ()), dim)
    return [*_broadcast(classes, batches), *(lettered.get(letter, ()) for letter in output)]


def _along(operand: Reading, dim: Any, rank: int) -> list[Dim]:
    """For a reduction, a scan or a reordering."""
    if rank == len(operand.dims) or not rank:
        return operand.dims[:rank]
    gone = {d % len(operand.dims) for d in ([dim] if isinstance(dim, int) else dim or ())}
    return [each for d, each in enumerate(operand.dims) if d not in gone]


def _laid_end_to_end(
    classes: AxisClasses, pieces: Sequence[Reading], dim: int, is_new: bool
) -> list[Dim]:
    rank = max(len(piece.dims) for piece in pieces)
    pieces = [piece for piece in pieces if len(piece.dims) == rank]  # Torch ignores the empty.
    shapes = [[*p.dims[:dim], (), *p.dims[dim:]] if is_new else p.dims for p in pieces]
    found, position = _broadcast(classes, shapes), 0
    found[dim] = found[dim] or ((len(pieces), object()),)
    for piece in pieces:
        size = 1 if is_new else piece.shape[dim]
        if size == 1:
            classes.meet(found[dim][0][1], position, piece.picks)
        position += size
    return found


def _indexed(classes: AxisClasses, source: Reading, indices: Sequence[Reading | None]) -> list[Dim]:
    """The result has the indices' dimensions. Only an index that keeps the order joins them."""
    rest, whole, chosen, places = list(source.dims), list[Dim](), [], set()
    for index in indices if rest else ():
        if index is None:
            whole.append(rest.pop(0))
            continue
        places.add(len(whole))
        if isinstance(index, BooleanIndex):
            masked = [classes.joined(rest.pop(0), each) for each in index.dims]
            chosen.append([tuple(part for each in masked for part in each)])
        else:
            classes.joined(rest.pop(0), *(index.dims if index.is_range else ()))
            chosen.append(index.dims)
    place = min(places) if len(places) == 1 else 0
    return [*whole[:place], *_broadcast(classes, chosen), *whole[place:], *rest]
