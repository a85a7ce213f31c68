"""Batched draws have the shapes and the law of Pyro's."""

import copy
import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine

import pyro_devguide as dg
from tests.support.paths import Y, normal_mean, runs_model


def unbroadcastable(x, y=None):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    side = pyro.sample("side", dist.Categorical(torch.ones(2)))
    mean = pyro.deterministic("mean", x @ slopes + slopes[side])
    with pyro.plate("columns", 4, dim=-2), pyro.plate("rows", len(x), dim=-1):
        return pyro.sample("y", dist.Normal(mean, 0.01), obs=y)


def its_guide(x, y=None):
    pyro.sample("slopes", dist.Normal(torch.tensor([1.0, -2.0]), 0.5).to_event(1))
    pyro.sample("side", dist.Categorical(torch.tensor([0.2, 0.8])))


X = torch.arange(6.0).view(3, 2)


@pytest.mark.parametrize("args", [(X,), (X, torch.ones(4, 3))])
@pytest.mark.parametrize(
    "options",
    [
        {"num_samples": 25},
        {"num_samples": 25, "guide": its_guide},
        {"num_samples": 25, "guide": its_guide, "return_sites": ["_RETURN", "side"]},
        {"posterior_samples": {"slopes": torch.ones(25, 2)}},
        {"posterior_samples": {"slopes": torch.ones(25, 2)}, "return_sites": None},
    ],
)
def test_sites_shapes_and_dtypes_are_pyros(options, args):
    ours = dg.Predictive(unbroadcastable, **options)
    found, expected = ours(*args), infer.Predictive(unbroadcastable, **options)(*args)
    assert "batched" in ours.explain()
    assert [(k, v.shape, v.dtype) for k, v in found.items()] == [
        (k, v.shape, v.dtype) for k, v in expected.items()
    ]


def test_each_draw_follows_its_own_latents(monkeypatch):
    monkeypatch.setattr("pyro_devguide.model.vectorized.CHUNK_ELEMENTS", 50_000)
    draws = dg.Predictive(unbroadcastable, guide=its_guide, num_samples=4000)(X)
    slopes, side = draws["slopes"].view(4000, 2), draws["side"].view(4000, 1)
    mean = slopes @ X.T + slopes.gather(1, side)
    torch.testing.assert_close(draws["mean"].view(4000, 3), mean)
    assert (draws["y"] - mean[:, None]).std().item() == pytest.approx(0.01, rel=0.02)
    assert slopes.mean(0).tolist() == pytest.approx([1, -2], abs=0.03)
    assert slopes.std(0).tolist() == pytest.approx([0.5, 0.5], abs=0.03)
    assert side.float().mean().item() == pytest.approx(0.8, abs=0.02)


def test_a_later_call_is_not_recorded_again_yet_follows_every_change():
    config, x = {"shift": 0.0}, torch.zeros(3)

    def model(x):
        pyro.deterministic("out", x + config["shift"] + pyro.param("p", torch.tensor(0.0)))
        pyro.sample("noise", dist.Normal(0.0, 1.0))

    predictive = dg.Predictive(model, num_samples=30)
    pyro.set_rng_seed(1)
    first = predictive(x)
    pyro.set_rng_seed(1)
    torch.testing.assert_close(predictive(x), first)
    assert not runs_model(lambda: predictive(x))
    changes = (
        lambda: x.add_(1),
        lambda: config.update(shift=1.0),
        lambda: pyro.get_param_store().__setitem__("p", torch.tensor(1.0)),
    )
    for expected, change in enumerate(changes, start=1):
        change()
        assert (predictive(x)["out"] == expected).all()
    assert (copy.deepcopy(predictive)(x + 1)["out"] == 4).all()


def from_python():
    pyro.deterministic("z", torch.tensor(random.random()))


def branching():
    pyro.deterministic("z", torch.rand(()) if torch.rand(()) > 0.5 else -torch.rand(()))


@pytest.mark.parametrize(
    ("model", "why"), [(from_python, "Python's random"), (branching, "branch")]
)
def test_what_cannot_be_captured_is_drawn_one_by_one(model, why):
    predictive = dg.Predictive(model, num_samples=30)
    assert len(predictive()["z"].unique()) == 30 and why in predictive.explain()


def test_a_bad_draw_raises_pyros_error():
    def model():
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Exponential(1.0))))

    with pytest.raises(ValueError, match="rate"):
        dg.Predictive(model, {"rate": torch.tensor([1.0] * 29 + [-1.0])})()


@pytest.mark.parametrize("count", [2, 30])
def test_the_guide_runs_masked(count):
    def guide(y):
        assert poutine.get_mask() is False
        pyro.sample("z", dist.Normal(0.0, 1.0))

    assert dg.Predictive(normal_mean, guide=guide, num_samples=count)(Y)["z"].shape == (count, 1)


def test_outer_handlers_see_every_draw():
    with poutine.condition(data={"z": torch.tensor(5.0)}):
        assert (dg.Predictive(normal_mean, num_samples=30)(Y)["z"] == 5).all()
