"""Models that no graph could stand for run eagerly, and say why."""

import itertools
import math
import random
import sys
import time

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.paths import (
    Y,
    adam,
    normal_mean,
    point_guide,
    same_path,
)


def counter():
    state = {"steps": 0}

    def model():
        state["steps"] += 1
        normal_mean(Y, float(state["steps"]))

    return model


def iterator():
    weights = itertools.count(1)
    return lambda: normal_mean(Y, float(next(weights)))


def own_generator():
    generator = np.random.default_rng(0)
    return lambda: normal_mean(Y + generator.random())


def latent_read():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, math.exp(z.item())), obs=torch.tensor(6.0))

    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lambda: normal_mean(Y + random.random()), "Python's random generator"),
        (lambda: lambda: normal_mean(Y + np.random.rand()), "NumPy's random generator"),
        (own_generator, "random numbers from generator"),
        (counter, r"each step changes state\['steps'\]"),
        (iterator, "iterator weights"),
        (latent_read, r"read into Python \(.*test_staying_eager.py, line \d+\)"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_with_one_warning(make, cause):
    with pytest.warns(dg.CaptureWarning, match=cause) as caught:
        svi = same_path(lambda: (make(), point_guide, lambda step, svi: svi.step()))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not svi.compiled and "eagerly" in svi.explain()


@pytest.mark.parametrize("source", ["clock", "file"])
def test_a_model_that_reads_the_clock_or_a_file_is_not_captured(source, tmp_path):
    (path := tmp_path / "weight").write_text("2")

    def model(is_used):
        if is_used:
            normal_mean(
                Y, 1.0 + (time.time() < 0) if source == "clock" else float(path.read_text())
            )
        else:
            normal_mean(Y)

    svi = dg.SVI(model, point_guide, adam(), dg.Trace_ELBO(), compile=True)
    assert svi.step(False) and svi.compiled
    with pytest.warns(dg.CaptureWarning, match=rf"{source} .*test_staying_eager.py, line"):
        svi.step(True)
    assert sys.getprofile() is None
