"""Hooks on parameters watch and change captured gradients as they do eager ones."""

import pyro
import pytest
import torch
from pyro import infer

import pyro_devguide as dg
from tests.support.paths import Y, normal_mean, point_guide, runs_model

pytestmark = pytest.mark.usefixtures("no_compiler")

TRAINERS = {
    "svi": lambda *parts: dg.SVI(*parts, dg.Trace_ELBO(), compile=True),
    "jit": lambda *parts: infer.SVI(*parts, dg.JitTrace_ELBO()),
}
HOOKS = {
    "logs numbers": lambda p, log: p.register_hook(lambda g: log.append(g.item())),
    "logs tensors": lambda p, log: p.register_hook(lambda g: log.append(g.clone())),
    "halves": lambda p, log: p.register_hook(lambda g: g / 2),
    "reads .grad": lambda p, log: p.register_post_accumulate_grad_hook(
        lambda p: log.append(p.grad.item())
    ),
}


def train(trainer, hook, hooked_at=0):
    pyro.clear_param_store()
    log, point = [], pyro.param("point", torch.tensor(0.0)).unconstrained()
    svi = trainer(normal_mean, point_guide, pyro.optim.SGD({"lr": 0.02}))
    for step in range(12):
        if step == hooked_at:
            hook(point, log)
        svi.step(Y)
    return svi, [point.item(), *map(float, log)]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_hook_runs_once_in_each_captured_step(trainer, hook):
    _, expected = train(lambda *parts: infer.SVI(*parts, infer.Trace_ELBO()), HOOKS[hook])
    svi, found = train(TRAINERS[trainer], HOOKS[hook])
    assert found == pytest.approx(expected, rel=1e-5)
    assert not runs_model(lambda: svi.step(Y))


def test_a_hook_that_comes_after_the_capture_misses_no_step():
    svi, found = train(TRAINERS["svi"], HOOKS["logs numbers"], hooked_at=4)
    assert len(found) == 1 + 8 and svi.compiled
