"""Records a function, or a loss with the gradients that its graph must reproduce."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from pyro_devguide.capture.collector import collector_paused
from pyro_devguide.capture.ir.passes import assume_numbers_stay_finite, assume_reads
from pyro_devguide.capture.ir.tape import ALL_PASSES, Input, Passes, Tape, Uncapturable, Value
from pyro_devguide.capture.record import multinomial
from pyro_devguide.capture.record.autograd import hooks_set_aside, is_hooked
from pyro_devguide.capture.record.escapes import running
from pyro_devguide.capture.record.memory import COMPUTED_OUTSIDE, Memory
from pyro_devguide.capture.record.recorder import Recorder
from pyro_devguide.errors import INVALID
from pyro_devguide.rng import borrowed_generators, generator_states


def record(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
) -> tuple[Tape, list[Tensor]]:
    """The tape of a function of tensors, and its arguments there. The run leaves no mark.

    The examples need not pass validation. Under ``no_grad``, the tape has no gradients.
    """
    recorder = Recorder(ALL_PASSES, lenient=True)
    arguments = [t.detach().contiguous().requires_grad_(t.is_floating_point()) for t in examples]
    for tensor in arguments:
        recorder.memory.admit(tensor, Input(tensor), varies=True)
    try:
        with borrowed_generators(), running(recorder):
            outputs = function(*arguments)
        recorder.attempt(recorder.finish, outputs)
    except INVALID:
        if recorder.failure is None:
            raise
    finally:
        recorder.memory.undo()
    tape = recorder.tape
    if recorder.failure is not None:
        raise recorder.failure
    if line := next(iter(recorder.memory.inherited.values()), None):
        raise Uncapturable(f"{COMPUTED_OUTSIDE} ({line})")
    if line := next((read.line for w, read in tape.reads.items() if w.value.varies), None):
        raise Uncapturable(f"it branches on a value ({line})")
    assume_reads(tape, ALL_PASSES)
    if recorder.hides_gradients and any(window.carries_gradient for window in tape.outputs):
        raise Uncapturable("it has a custom gradient")
    return tape, arguments


class Recording:
    """One real run of ``function``, which returns a scalar loss.

    The forward pass alone is recorded where that is enough: differentiating the batched forward
    pass gives a shared tensor one gradient, not one for each site. Where the run hides gradients
    from the tape, or if ``joint`` is given, the backward pass is recorded too.

    ``arguments`` are the tensors that later calls replace; ``varying`` those among them that
    change at every step.

    The leaves' hooks may log, so they are not recorded. If ``hooked``, they are still to be run.
    With ``only_tape``, a backward pass that is not recorded is not run.

    ``kept`` is called after the forward pass. It gives the tensors that outlive the run.
    """

    @collector_paused()
    def __init__(
        self,
        function: Callable[[], Tensor],
        arguments: Sequence[Tensor] = (),
        varying: Sequence[Tensor] = (),
        passes: Passes = ALL_PASSES,
        joint: bool = False,
        only_tape: bool = False,
        kept: Callable[[Memory], Sequence[Tensor]] = lambda memory: (),
    ) -> None:
        self.arguments, self.passes, self._only_tape = arguments, passes, only_tape
        self._rewind = generator_states()
        self._recorder = recorder = Recorder(passes, forking=True)
        self.tape: Tape = recorder.tape
        self.leaves: dict[Value, Tensor] = {}
        self.hooked = False
        self.kept: Sequence[Tensor] = ()
        self.check_of_draws: str | None = None  # See `assume_numbers_stay_finite`.
        self.gradients: dict[Value, Tensor] = {}
        for tensor in arguments:
            recorder.attempt(self._admit, tensor, any(tensor is v for v in varying))
        try:
            with multinomial.by_halves(), running(recorder):
                self.loss = function()
        except Exception:
            recorder.memory.undo()
            raise
        self.joint = joint or recorder.hides_gradients
        recorder.attempt(self._close, kept)

    @property
    def failure(self) -> Uncapturable | None:
        return self.failure_but_for(())

    def failure_but_for(self, carried: Container[int]) -> Uncapturable | None:
        """The failure, were the tensors with these ids to be given as arguments."""
        inherited = self._recorder.memory.inherited.items()
        line = next((line for key, line in inherited if key not in carried), None)
        return Uncapturable(f"{COMPUTED_OUTSIDE} ({line})") if line else self._recorder.failure

    @property
    def finite(self) -> bool:
        flags = [t.isfinite().all().cpu() for t in (self.loss, *self.gradients.values())]
        return bool(torch.stack(flags).all())

    def undo(self) -> None:
        """Take back the run's draws, and its writes to tensors from outside."""
        self._recorder.memory.undo()
        self._rewind()

    def _admit(self, tensor: Tensor, varies: bool) -> None:
        if tensor.requires_grad and not varies:
            raise Uncapturable("an argument requires gradients")
        if tensor.layout is torch.strided and tensor.numel():
            self._recorder.memory.admit(tensor, Input(tensor), varies)
            self._recorder.memory.inherited.pop(id(tensor), None)

    def _close(self, kept: Callable[[Memory], Sequence[Tensor]]) -> None:
        if not isinstance(self.loss, Tensor) or self.loss.numel() != 1:
            raise Uncapturable("the loss is not a tensor with one element")
        memory = self._recorder.memory
        memory.cell(self.loss)
        self.kept = kept(memory)
        self.tape.kept = [memory.read(tensor, tracked=True) for tensor in self.kept]
        self.leaves = {
            v: source.tensor for v, source in self.tape.inputs.items() if v.differentiable
        }
        tensors = list(self.leaves.values())
        self.hooked = any(map(is_hooked, tensors))
        if not memory.inherited:  # Their history may serve only once.
            with hooks_set_aside(tensors), running(self._recorder) if self.joint else nullcontext():
                self._differentiate(tensors)
        self._recorder.finish([self.loss, *(self.gradients.values() if self.joint else ())])
        self.check_of_draws = assume_numbers_stay_finite(self.tape, self.passes)

    def _differentiate(self, tensors: Sequence[Tensor]) -> None:
        if tensors and self.loss.requires_grad and (self.joint or not self._only_tape):
            found = torch.autograd.grad(self.loss, tensors, retain_graph=True, allow_unused=True)
            self.gradients = {
                v: g for v, g in zip(self.leaves, found, strict=True) if g is not None
            }
