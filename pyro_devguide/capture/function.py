"""A recorded function that runs on the best back end which has proved itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.batch.graph import BatchedGraph, Evaluation
from pyro_devguide.capture.batch.inputs import Inputs
from pyro_devguide.capture.collector import collector_paused
from pyro_devguide.capture.ir.tape import ALL_PASSES, Uncapturable
from pyro_devguide.capture.record.recording import record
from pyro_devguide.capture.runtime import cudagraph, native
from pyro_devguide.capture.runtime.base import BAD_VALUE, Backend, Compilation, Unavailable
from pyro_devguide.capture.runtime.flat_graph import FlatGraph
from pyro_devguide.capture.runtime.inductor import InductorCompilation
from pyro_devguide.capture.runtime.openmp import allow_forks
from pyro_devguide.capture.runtime.replay import Replay
from pyro_devguide.capture.runtime.uploads import Uploading, on_device
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import raise_if_machine_fault
from pyro_devguide.rng import borrowed_generators

Result = tuple[Sequence[Tensor], Tensor]
"""The outputs, and whether they are valid."""

_Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_NOISE_AT_ONCE = 1 << 16  # Elements.


def gradients_of(value: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zeros for the leaves that ``value`` does not depend on."""
    if not value.requires_grad:
        return list(map(torch.zeros_like, leaves))
    return torch.autograd.grad(value, leaves, materialize_grads=True)


class WrongResult(Exception):
    """A back end did not reproduce the graph that it was made from."""


class CapturedFunction:
    """Tensors in, ``(outputs, valid)`` out.

    ``valid`` is false where the recorded code would have failed validation, met an index out of
    range or taken another branch. Such a run changes nothing, and its outputs mean nothing. Other
    tensors that the code read are read live, and noise is drawn afresh. Python state is not
    followed: that is for guards.

    Runs are replayed until `compile` succeeds; ``obstacle`` says why it did not. On a GPU, either
    kind of run is launched as one CUDA graph.
    """

    _loss: int | None = None  # Which output is a loss.
    uses_tf32 = False

    def __init__(self, graph: BatchedGraph, eps: float) -> None:
        allow_forks()
        self.graph, self.inputs, self.eps = graph, graph.inputs, eps
        self.compiled = False
        self.obstacle: str | None = None

    @staticmethod
    @collector_paused()
    def record(function: Callable[..., Sequence[Tensor]], *examples: Tensor) -> CapturedFunction:
        """Capture ``function(*examples)``, or raise `Uncapturable`."""
        tape, arguments = record(function, examples)
        graph = BatchedGraph(tape, Inputs(tape, arguments), tape.outputs, ALL_PASSES)
        captured = CapturedFunction(graph, agreement.precision_of(tape))
        captured.uses_tf32 = agreement.uses_tf32(tape)
        return captured

    def __call__(self, *arguments: Tensor) -> Result:
        self.inputs.load(arguments)
        return self.run()

    def run(self) -> Result:
        """Run on the arguments that were loaded last. The next run may overwrite the result."""
        inputs, backend = self.inputs, self.backend
        inputs.draw()
        try:
            *outputs, valid = backend(inputs.tensors)
        except BAD_VALUE as error:
            raise_if_machine_fault(error)
            *outputs, valid = self._failure
        inputs.store()
        return outputs, valid

    def repeat(self, count: int) -> Result:
        """Like ``count`` calls of `run`, with the results stacked and no wait for the device."""
        results = self.room_for(count)
        size = max(1, _NOISE_AT_ONCE // max(self.inputs.noise_size, 1))
        try:
            for start in range(0, count, size):
                part = results if count <= size else [t[start : start + size] for t in results]
                self.fill(
                    part, self.inputs.noise_rows(len(part[0])), self.backend, self.inputs.tensors
                )
        finally:
            self.inputs.store()
        return results[:-1], results[-1]

    def map(
        self, count: int, own: Sequence[Tensor], shared: Sequence[Tensor], independent: bool
    ) -> Result:
        """``count`` results at once, by torch code that can be differentiated and recorded.

        The arguments are a row of each of ``own``, and then ``shared``. Rows have noise of their
        own if they are ``independent``. The function must write to no tensor from outside.
        """
        noise = list(self.inputs.noise_rows(count if independent else 1).values())
        rows, common = (noise, []) if independent else ([], [each[0] for each in noise])

        def one(_: Tensor, arguments: Sequence[Tensor], draws: Sequence[Tensor]) -> list[Tensor]:
            outputs, valid, _changes = self.graph(
                [*self.inputs.live([*arguments, *shared]), *draws, *common]
            )
            return [*outputs, valid]

        sized = torch.empty(count, 0)  # There may be no other rows.
        if count == 1 or not self.graph.can_be_mapped:
            runs = []
            for i in range(count):
                with nullcontext() if independent or i == count - 1 else borrowed_generators():
                    runs.append(one(sized, [t[i] for t in own], [t[i] for t in rows]))
            columns = zip(*runs, strict=True)
            results = [torch.stack(each) if count > 1 else each[0][None] for each in columns]
        else:
            randomness = "different" if independent else "same"
            results = torch.vmap(one, randomness=randomness)(sized, list(own), rows)
        return results[:-1], results[-1]

    @cached_property
    def program(self) -> FlatGraph:
        with borrowed_generators(), collector_paused():
            return FlatGraph(self._run_batched, self.inputs.tensors)

    @cached_property
    def compilation(self) -> Compilation:
        if native.covers(self.program.tape):
            return native.NativeCompilation(self.program, self.inputs.steady)
        return InductorCompilation(self.program)

    @cached_property
    def backend(self) -> Backend:
        return self._proved(Replay(self.program.tape), self._trial(self._run_batched))

    @collector_paused()
    def compile(self) -> None:
        """Move to a faster back end. On a fault, stay and note why."""
        try:
            if (expected := self._standard()) is None:
                return
            tensors = on_device(self.inputs.tensors, self.program.uploaded)
            for backend in self.compilation.backends(tensors):
                self.backend, self.compiled = self._proved(backend, expected), True
        except (Unavailable, Uncapturable) as error:
            self.obstacle = str(error)
        except Exception as error:
            self.obstacle = excuse(error)

    def confirm(self) -> None:
        """Try the compiled code out again on the present inputs. On a fault, go back to replay."""
        try:
            self._checked(self.backend, self._trial(self._run_batched))
        except BAD_VALUE as error:
            raise_if_machine_fault(error)
        except WrongResult as error:
            self.obstacle, self.compiled = excuse(error), False
            del self.backend

    def _evaluate(self, tensors: Sequence[Tensor]) -> Evaluation:
        """What a run computes. Subclasses add to it."""
        return self.graph(tensors)

    def _run_batched(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs, valid, changes = self._evaluate(tensors)
        with torch.no_grad():
            kept = [torch.where(valid.to(old.device), new, old) for old, new in changes]
            for (old, _), new in zip(changes, kept, strict=True):
                old.detach().copy_(new)
        return [*outputs, valid]

    def room_for(self, count: int) -> list[Tensor]:
        return [t.new_empty((count, *t.shape)) for t in self._failure]

    def fill(
        self,
        results: Sequence[Tensor],
        rows: Mapping[int, Tensor],
        backend: Backend,
        tensors: Sequence[Tensor],
    ) -> None:
        """Take a run for each row of ``results``. ``rows`` has the contents of some inputs."""
        run, count = 0, len(results[0])
        while (run := backend.repeat(tensors, rows, results, run)) < count:
            for result, failed in zip(results, self._failure, strict=True):
                result[run] = failed
            run += 1

    @cached_property
    def _failure(self) -> list[Tensor]:
        """What stands for the results of a run that raised an error."""
        return [
            torch.full(
                (), math.nan if v.dtype.is_floating_point else 0, dtype=v.dtype, device=v.device
            ).expand(shape)
            for v, shape, *_ in self.program.tape.outputs
        ]

    def _standard(self) -> list[Tensor] | None:
        """What a new back end must give. None if this run is not valid, and so proves little."""
        try:
            expected = self._trial(vars(self).get("backend", self._run_batched))
        except BAD_VALUE as error:
            raise_if_machine_fault(error)
            return None
        return expected if expected[len(self.program.tape.outputs) - 1] else None

    def _proved(self, backend: Backend, expected: Sequence[Tensor]) -> Backend:
        """``backend`` once it has given ``expected``, in a CUDA graph if that does too."""
        plain = self._checked(backend, expected)
        if not self.program.on_accelerator:
            return plain
        try:
            return self._checked(cudagraph.CudaGraph(backend, self.program), expected)
        except Unavailable as error:
            backend.no_cuda_graph = str(error)
        except WrongResult as error:
            backend.no_cuda_graph = f"it failed with {excuse(error)}"
        return plain

    def _checked(self, backend: Backend, expected: Sequence[Tensor]) -> Backend:
        backend = self._fed(backend)
        if not agreement.agree(
            self._trial(backend), expected, self.eps, self._loss, self._replayer
        ):
            raise WrongResult(f"the graph gave another result when {backend.description}")
        return backend

    def _replayer(self) -> Callable[[], list[Tensor]]:
        return partial(self._trial, self._fed(Replay(self.program.tape)))

    def _fed(self, backend: Backend) -> Backend:
        uploaded = self.program.uploaded
        return Uploading(backend, self.inputs.tensors, uploaded) if uploaded else backend

    def _trial(self, runner: _Runner) -> list[Tensor]:
        """All that a run returns and writes. The run is then taken back."""
        written = [self.inputs.tensors[i] for i in self.program.written]
        originals = [tensor.clone() for tensor in written]
        try:
            with borrowed_generators():
                return [t.detach().clone() for t in (*runner(self.inputs.tensors), *written)]
        finally:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
