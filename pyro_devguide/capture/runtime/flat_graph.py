"""Flattens a tensor function into the graph that every back end takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from pyro_devguide.capture.ir.calls import CALL, CALLEES
from pyro_devguide.capture.ir.passes import pruned
from pyro_devguide.capture.ir.tape import Input, Passes, Uncapturable
from pyro_devguide.capture.record.recorder import Recorder
from pyro_devguide.capture.runtime import uploads

UNBATCHED = Passes(flatten=False, batch=False)


class FlatGraph:
    """A function as the one tape that every back end takes.

    ``function(inputs)``, backward passes and in-place updates included, as one tape.

    The function is run once, and its changes to ``inputs`` are then taken back. Where a
    few small tensors on the host are all that keeps a tape from one device, it is moved there,
    and takes copies of the inputs that are ``uploaded``.
    """

    def __init__(
        self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> None:
        recorder = Recorder(UNBATCHED, closed=True)
        for tensor in inputs:
            recorder.memory.admit(tensor, Input(tensor))
        try:
            with recorder:
                outputs = function(inputs)
            self.tape = tape = recorder.finish(outputs)
        finally:
            recorder.memory.undo()
        if tape.reads:
            raise Uncapturable("a backward pass branches on a value")
        tape.nodes = pruned(tape.nodes, [*tape.outputs, *tape.writes.values()])
        self.written = [i for i, value in enumerate(tape.inputs) if value in tape.writes]
        self.size = len(tape.nodes)
        self.elements = sum(v.size for node in tape.nodes for v in node.outputs if v is not None)
        # The compiled functions that it calls, which it keeps alive.
        self.calls = [CALLEES[node.args[1]] for node in tape.nodes if node.op is CALL]
        self.uploaded = uploads.move_to_device(tape)
        self.devices = {value.device for value in uploads.values_of(tape)}
        self.on_accelerator = any(device.type != "cpu" for device in self.devices)
