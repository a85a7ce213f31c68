"""Runs one scenario under our SVI and under Pyro's, and compares them step by step."""

import random
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import infer, poutine

import pyro_devguide as dg

Y = torch.tensor([1.0, 2.0, 4.0])


def normal_mean(y, weight=1.0):
    with poutine.scale(scale=weight):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)


def point_guide(*args, **kwargs):
    pyro.sample("z", dist.Delta(pyro.param("point", lambda: torch.tensor(0.0))))


def adam():
    return pyro.optim.Adam({"lr": 0.1})


def runs_model(call):
    """Whether ``call()`` reaches ``pyro.sample``."""
    seen = set()
    sys.setprofile(lambda frame, event, arg: seen.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return pyro.sample.__code__ in seen


def same_path(scenario, optim=adam, steps=24, **options):
    """``scenario()`` gives a model, a guide, and ``drive(step, svi)``, which takes one step."""
    paths = []
    for make, elbo, extra in [
        (infer.SVI, infer.Trace_ELBO, {}),
        (dg.SVI, dg.SurrogateELBO, {"compile": True} | options),
    ]:
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model, guide, drive = scenario()
        svi = make(model, guide, optim(), elbo(), **extra)
        losses = []
        for step in range(steps):
            random.seed(step)
            np.random.seed(step)
            losses.append(drive(step, svi))
        store = {name: value.detach() for name, value in pyro.get_param_store().items()}
        paths.append((torch.tensor(losses), store))
    torch.testing.assert_close(paths[1], paths[0], rtol=1e-4, atol=1e-5)
    return svi


def called_with(model, arguments):
    """A scenario whose step is given ``arguments(step)``."""
    return lambda: (model, point_guide, lambda step, svi: svi.step(*arguments(step)))


def changed_once(make):
    """``make()`` gives a model and a function that changes what it depends on."""

    def scenario():
        model, change = make()

        def drive(step, svi):
            if step == 13:
                change()
            return svi.step()

        return model, point_guide, drive

    return scenario
