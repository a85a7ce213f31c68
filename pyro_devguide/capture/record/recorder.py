"""Runs a function once, for real, and writes its operators on a tape.

The recorder never disturbs the run. When it meets something that a tape cannot express, it notes
why and steps aside, so the result can still serve as an eager step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture.ir.builder import MANY_OPERANDS, Builder, ValueLayout
from pyro_devguide.capture.ir.tape import (
    OPERAND,
    Input,
    Node,
    Noise,
    Passes,
    Read,
    Tape,
    Uncapturable,
    Value,
    Window,
)
from pyro_devguide.capture.record import canonical, domains, frames, noise, operators, streams
from pyro_devguide.capture.record.memory import Memory, memory_order, storage_address
from pyro_devguide.capture.record.operators import OperatorKind
from pyro_devguide.capture.strict import excuse

aten = torch.ops.aten
READS_A_VARYING_VALUE = "a value that changes at every step is read into Python"
Finish = Callable[[Any], object]  # Takes the operator's result.


class Recorder(noise.Interceptor):
    """The dispatch mode that writes a run's operators on a tape.

    Each ``_on_*`` method looks at a call before it runs and returns what to do after.

    ``failure`` says why the tape is useless, if it is. ``hides_gradients`` is set when
    differentiating the tape would not give autograd's answer, as with a custom backward.
    A ``closed`` run is our own code: it has no inputs but those admitted beforehand.
    A ``lenient`` one is told that its distributions' checks have passed, whether or not they have.
    Only a ``forking`` one may read a number into Python that changes at every step.
    """

    def __init__(
        self, passes: Passes, closed: bool = False, lenient: bool = False, forking: bool = False
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self.builder = Builder(self.tape, passes)
        self.memory = Memory(self.builder, closed)
        self.failure: Uncapturable | None = None
        self.hides_gradients = False
        self.paused = False
        self._closed, self._lenient, self._forking = closed, lenient, forking
        self._integers_read: dict[int, Window] = {}
        self._seeding = noise.SeedingWatch()
        self._handlers = {kind: getattr(self, f"_on_{kind.name.lower()}") for kind in OperatorKind}

    def finish(self, outputs: Sequence[Tensor]) -> Tape:
        """Close the tape, or raise what spoiled it."""
        if self.failure is not None:
            raise self.failure
        if not self._closed and self._seeding.has_jumped():
            raise Uncapturable("it seeds or rewinds torch's random generator")
        self.tape.outputs = [self.memory.read(t, tracked=True) for t in outputs]
        self.memory.finish()
        return self.tape

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do some bookkeeping. A fault in it ends the recording, never the user's run."""
        if self.failure is None:
            try:
                return action(*args)
            except Uncapturable as error:
                self.failure = Uncapturable(f"{error} ({frames.user_line()})")
            except Exception as error:
                self.failure = Uncapturable(f"recording failed with {excuse(error)}")
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._efficientzerotensor.default:  # Such zeros have no memory to know them by.
            op = aten.zeros.default
        elif op in operators.LAZY_VIEWS:  # A window has no bit for a pending conjugation.
            op = operators.LAZY_VIEWS[op]
        traits = None if self.paused else self.attempt(operators.traits, op)
        if traits is None:
            return op(*args, **kwargs)
        if (
            traits.reparameterised
            and (result := noise.reparameterised(self, op, args, kwargs)) is not None
        ):
            return result
        with torch._C.DisableTorchFunction():
            if self._lenient and traits.kind is OperatorKind.READ and _is_check(op, args[0]):
                self.attempt(lambda: self.builder.assume(self.memory.read(args[0])))
                return True
            finish = self.attempt(self._begin, traits.kind, op, args, kwargs)
            try:
                if traits.domains and not self._closed:
                    domains.check(op, args)
                if traits.kind in (OperatorKind.NOISE, OperatorKind.DRAW):
                    result = self._seeding.draw(op, args, kwargs)
                else:
                    result = op(*args, **kwargs)
            except Exception:
                self.attempt(_refuse, "it catches an error that an operator raised")
                raise
            if finish is not None:
                self.attempt(finish, result)
        return result

    def assume_unchanged(
        self, tensor: Tensor, checking: bool = False, followable: bool = False
    ) -> None:
        """Python has seen the values of ``tensor``: the tape holds only while they stay."""
        window = self.memory.read(tensor)
        if window.value.constant is not None:
            return
        is_flag = tensor.dtype is torch.bool and tensor.numel() == 1
        if checking or (is_flag and frames.in_validation()):
            self.builder.assume_shows(window, tensor)
            return
        may_vary = is_flag or (self._forking and (followable or tensor.numel() == 1))
        if window.value.varies and not may_vary:
            raise Uncapturable(READS_A_VARYING_VALUE)
        seen, draws = tensor.detach().clone(), len(self.tape.noise)
        read = Read(seen, frames.user_line(), draws, followable, frames.user_globals())
        self.tape.reads.setdefault(window._replace(detached=True), read)
        if self._forking and read.is_integer and not window.shape:
            self._integers_read[int(read.value)] = window._replace(detached=True)

    def _begin(self, kind: OperatorKind, op: Any, args: tuple, kwargs: dict) -> Finish | None:
        self.tape.calls += 1
        if kwargs and kwargs.get("generator") is not None:
            raise Uncapturable("it draws from a torch.Generator of its own")
        if not torch._C._is_fwd_grad_enabled():  # Only so inside an autograd.Function.
            self.hides_gradients = True
        return self._handlers[kind](op, args, kwargs)

    def _node(self, op: Any, args: tuple, kwargs: dict) -> Node:
        traits = operators.traits(op)
        op = traits.synonym
        if traits.domains:
            op, args = canonical.without_masks(self, op, args)
        operands: list[Window] = []
        positional = self._template(args, operands)
        named = tuple(zip(kwargs, self._template(kwargs.values(), operands), strict=True))
        node = Node(op, positional, named, tuple(operands))
        if traits.tensor_overload is not None and len(operands) == 1:
            overload = traits.tensor_overload
            canonical.lift_number(self.builder, node, args, overload, self._integers_read)
        if traits.domains and not self._closed and (rule := operators.traits(op).domains):
            domains.guard(self.builder, node, rule(args))
        return node

    def _template(self, items: Iterable[Any], operands: list[Window]) -> tuple:
        template = []
        for item in items:
            if isinstance(item, Tensor):
                operands.append(self.memory.read(item, torch.is_grad_enabled()))
                item = OPERAND
            elif isinstance(item, (list, tuple)):
                item = self._template(item, operands)
            template.append(item)
        return tuple(template)

    def _values(self, node: Node, results: Sequence[Tensor | None]) -> Sequence[Value | None]:
        """Put ``node`` on the tape, unless its results can never change."""
        layouts = list(map(_layout, results))
        fixed = node.drawn is None and self.builder.passes.fold
        for window in node.operands:
            fixed = fixed and window.value.constant is not None
        if fixed or not any(layouts):
            return [
                None if r is None or layout is None else self.builder.constant(_folded(node, r))
                for r, layout in zip(results, layouts, strict=True)
            ]
        if len(node.operands) > MANY_OPERANDS:
            return canonical.as_concat(self.builder, node, layouts)
        return self.builder.node(node, layouts)

    def _create(self, node: Node, result: Any) -> None:
        results = _listed(result)
        node.several = results is result
        for tensor, value in zip(results, self._values(node, results), strict=True):
            if tensor is not None and value is not None:
                self.memory.create(tensor, value)

    def _on_pure(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        node = self._node(op, args, kwargs)
        if op._opname in operators.BATCH_NORMS and args[3] is not None and args[5]:
            return self._batch_norm(node, args[3:5])
        return lambda result: self._create(node, result)

    def _batch_norm(self, node: Node, statistics: Sequence[Tensor]) -> Finish:
        if node.op is not aten.native_batch_norm.default:
            raise Uncapturable(f"the operator {node.op} updates running statistics")
        node.op, node.several = aten._native_batch_norm_legit_functional.default, True
        for tensor in statistics:
            self.memory.prepare_write(tensor)

        def finish(result: Any) -> None:
            *outputs, mean, variance = self._values(node, [*result, *statistics])
            for tensor, value in zip(result, outputs, strict=True):
                self.memory.create(tensor, value)  # type: ignore[arg-type]
            for tensor, value in zip(statistics, (mean, variance), strict=True):
                value.differentiable = False  # type: ignore[union-attr]
                self.memory.write(tensor, value)  # type: ignore[arg-type]

        return finish

    def _on_sized_by_value(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        if op is aten.masked_select.default and args[0].shape == args[1].shape:
            return self._on_pure(aten.index.Tensor, (args[0], [args[1]]), {})
        for tensor in (a for a in args if isinstance(a, Tensor)):
            is_mask = op is aten.nonzero.default and tensor.dtype is torch.bool and self._forking
            if self.memory.read(tensor).value.varies and not is_mask:
                raise Uncapturable(f"the shape that {op} returns depends on values that change")
            self.assume_unchanged(tensor, followable=is_mask)

        def finish(result: Any) -> None:
            for tensor in _listed(result):
                self.memory.create(tensor, self.builder.constant(_ordered(tensor)))

        return finish

    def _on_view(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        source = args[0]
        if op in operators.SPARSE_PARTS:
            return lambda part: self.memory.admit(part, Input(source, op))
        if op._schema.is_mutable and source.numel() and self.memory.is_outside(source):
            raise Uncapturable("it reshapes a tensor from outside the step in place")
        if op._opname.startswith("as_strided") and args[3:] and source.storage_offset():
            raise Uncapturable(f"the operator {op} addresses memory by its absolute position")

        def finish(result: Any) -> None:
            for view in filter(Tensor.numel, _listed(result)):
                if view.is_conj() or view.is_neg():
                    raise Uncapturable("it uses a lazily conjugated tensor")
                if storage_address(view) != storage_address(source):
                    self._create(self._node(op, args, kwargs), view)  # It had to copy.
                elif view.dtype is source.dtype:
                    self.memory.alias(view, source)
                else:
                    (value,) = self._values(self._node(op, args, kwargs), [view])
                    self.memory.create_beside(view, value, source)  # type: ignore[arg-type]

        return finish

    def _on_fresh(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        # An array's memory may have gaps, so it is copied whole. Guards watch the array.
        return lambda tensor: canonical.admit_constant(self.memory, tensor)

    def _on_fill(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        def finish(tensor: Tensor) -> None:
            if tensor.numel():
                filled = "empty" not in op._opname
                number = _ordered(tensor).view(-1)[0].item() if filled else 0
                self.memory.create(tensor, self.builder.number(number, tensor.dtype, tensor.device))

        return finish

    def _on_in_place(self, op: Any, args: tuple, kwargs: dict) -> Finish | None:
        target = args[0]
        if not target.numel():
            return None
        self._prepare_write(target)
        if op._opname in ("zero_", "fill_", "copy_"):
            value = canonical.assigned(self.memory, target, args[1] if args[1:] else 0)
            return lambda _: self.memory.write(target, value)
        node = self._node(operators.out_of_place(op), args, kwargs)
        return lambda _: self.memory.write(target, canonical.updated(self.builder, node, target))

    def _prepare_write(self, target: Tensor) -> None:
        self.memory.prepare_write(target)
        if not (target.requires_grad and torch.is_grad_enabled()):
            self.hides_gradients |= self.memory.cell(target).differentiable

    def _on_noise(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        in_place = op._schema.is_mutable
        if in_place and args[0].numel():
            self._prepare_write(args[0])

        def finish(tensor: Tensor) -> None:
            if not tensor.numel():
                return
            value = Value(tuple(tensor.shape), tensor.dtype, tensor.device, varies=True)
            law, stream = noise.LAWS[op](args), streams.current.get()
            self.tape.noise[value] = Noise(law, tensor.detach().clone(), stream)
            if not in_place:
                self.memory.create(tensor, value)
            if in_place or not tensor.is_contiguous():
                self.memory.write(tensor, value)

        return finish

    def _on_draw(self, op: Any, args: tuple, kwargs: dict) -> Finish:
        node = self._node(op, args, kwargs)
        # Recorded draws are put back to check the tape, which would cut their gradients.
        self.hides_gradients |= any(w.carries_gradient for w in node.operands)

        def finish(result: Any) -> None:
            node.drawn = tuple(_ordered(t).clone() for t in _listed(result) if t.numel())
            self._create(node, result)

        return finish

    def _on_read(self, op: Any, args: tuple, kwargs: dict) -> Finish | None:
        if op._opname not in ("equal", "allclose"):
            self.assume_unchanged(args[0], checking=op._schema.returns == [], followable=True)
        elif args[0].shape == args[1].shape or op._opname == "allclose":
            compare = torch.eq if op._opname == "equal" else torch.isclose
            with self, torch.no_grad():
                flag = compare(*args, **kwargs).all()
            self.assume_unchanged(flag)
        return None

    def _on_ignored(self, op: Any, args: tuple, kwargs: dict) -> None:
        return None


def _refuse(reason: str) -> None:
    raise Uncapturable(reason)


def _is_check(op: Any, tensor: Tensor) -> bool:
    reads_flag = op._opname in ("_local_scalar_dense", "is_nonzero") and tensor.dtype is torch.bool
    return reads_flag and frames.in_validation(frames.DISTRIBUTION_CHECKS)


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else (result,)


def _ordered(tensor: Tensor) -> Tensor:
    order = memory_order(tensor)
    return tensor if order is None else tensor.permute(order)


def _folded(node: Node, result: Tensor) -> Tensor:
    """An elementwise function of expanded numbers is one number, not a block to read each step."""
    uniform = torch.Tag.pointwise in node.op.tags and not any(any(w.strides) for w in node.operands)
    return result[(0,) * result.dim()] if uniform else _ordered(result)


def _layout(tensor: Tensor | None) -> ValueLayout | None:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        raise Uncapturable("an operator returns something other than a dense tensor")
    order, shape = memory_order(tensor), tuple(tensor.shape)
    if order is not None:
        shape = tuple(shape[d] for d in order)
    return None if 0 in shape else (shape, tensor.dtype, tensor.device, order)
