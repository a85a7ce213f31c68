"""Compares a captured step with autograd, on inputs other than those it was recorded on."""

import torch

from pyro_devguide.capture.ir.tape import ALL_PASSES
from pyro_devguide.capture.record.noise import Redraw
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.capture.step import Step


def capture(function, passes=ALL_PASSES, joint=False, compiled=False):
    recording = Recording(function, passes=passes, joint=joint)
    recording.undo()
    if recording.failure is not None:
        raise recording.failure
    step = Step(recording, at_once=lambda work, compilation: compiled)
    assert step.compiled == compiled, step.obstacle
    return step


def assert_replays(function, leaves, data=(), **options):
    step = capture(function, **options)
    with torch.no_grad():
        for tensor in (*leaves, *data):
            tensor.add_(torch.rand_like(tensor) / 4)
    step.inputs.load([])
    results, valid = step.run()
    assert valid
    with Redraw(step.inputs.drawn()):
        loss = function()
    expected = torch.autograd.grad(loss, leaves, allow_unused=True)
    found = dict(step.gradients(results))
    torch.testing.assert_close(results[0], loss.detach())
    for leaf, gradient in zip(leaves, expected, strict=True):
        torch.testing.assert_close(found.get(leaf), gradient)
    return step
