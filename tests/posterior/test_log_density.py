"""``LogDensity`` against closed forms, stock Pyro and finite differences."""

import itertools
import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

import pyro_devguide as dg
from tests.support.paths import Y, normal_mean, runs_model


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def rate(count):
    pyro.sample("count", dist.Poisson(pyro.sample("rate", dist.Exponential(1.0))), obs=count)


def blend(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    pyro.sample("y", dist.Normal(mean + 2 * side - 1, 1.0), obs=y)


def pareto(y):
    pyro.sample("y", dist.Pareto(pyro.sample("floor", dist.Uniform(0.0, 4.0)), 1.0), obs=y)


def branching(y):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.factor("half", y * (0.0 if z > 0 else -math.log(2)))


@pytest.mark.parametrize(
    ("model", "datum", "evidence"),
    [
        (rate, 2.0, 1 / 8),
        (blend, 0.0, math.exp(-1 / 4) / math.sqrt(4 * math.pi)),
        (pareto, 2.0, 1 / 8),
    ],
)
def test_it_integrates_to_the_evidence(model, datum, evidence):
    density = dg.LogDensity(model, doubles(datum))
    grid = torch.linspace(-15, 15, 30_000, dtype=torch.float64)
    for values in (density(grid[:, None]), density.value_and_grad(grid[:, None])[0]):
        assert torch.trapezoid(values.exp(), grid) == pytest.approx(evidence, rel=1e-3)


def varied(y):
    shares = pyro.sample("shares", dist.Dirichlet(y.new_ones(3)))
    factor = pyro.sample("factor", dist.LKJCholesky(3, y.new_ones(())))
    spread = pyro.sample("spread", dist.HalfNormal(y.new_ones(())))
    with pyro.plate("rows", len(y)):
        level = pyro.sample("level", dist.Normal(0.0, spread))
        pyro.sample("y", dist.MultivariateNormal(level[:, None] * shares, scale_tril=factor), obs=y)


def test_values_and_gradients_are_those_of_pyros_potential_before_and_after_compiling():
    y = torch.randn(4, 3, dtype=torch.float64)
    density, (_, potential, transforms, _) = (
        dg.LogDensity(varied, y),
        initialize_model(varied, (y,)),
    )
    points = torch.randn(5, density.size, dtype=torch.float64, requires_grad=True)
    sites = density.constrain(points)
    rows = ({name: transforms[name](value[i]) for name, value in sites.items()} for i in range(5))
    expected = -torch.stack(list(map(potential, rows)))
    (slopes,) = torch.autograd.grad(expected.sum(), points)
    torch.testing.assert_close(density(points), expected)
    torch.testing.assert_close(density.unconstrain(sites), points)
    for _ in range(100):
        torch.testing.assert_close(density.value_and_grad(points), (expected, slopes))
    assert density._current().direct is not None
    assert not runs_model(lambda: density(points))


def test_it_follows_the_data_to_its_device_and_has_a_hessian(device):
    density = dg.LogDensity(normal_mean, kwargs={"y": Y.to(device, torch.float64)})
    assert (density.size, density.dtype, density.device) == (1, torch.float64, device)
    value, slope = density.value_and_grad(torch.zeros(1))
    assert (value.device, value.shape, slope.item()) == (device, (), pytest.approx(7))
    hessian = torch.autograd.functional.hessian(density, torch.zeros(1, device=device))
    assert hessian.item() == pytest.approx(-4)


def test_where_there_is_no_density_it_is_minus_infinity_with_no_gradient():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        covariance = torch.eye(2) + z * (1 - torch.eye(2))
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), covariance), obs=torch.ones(2))
        pyro.factor("root", (z + 0.5).sqrt())

    density = dg.LogDensity(model)
    points = torch.tensor([[0.2], [3.0], [-0.7], [math.nan], [0.0]], requires_grad=True)
    values, slopes = density.value_and_grad(points)
    assert (values == -math.inf).tolist() == [False, True, True, True, False]
    assert not slopes[1:4].any() and slopes[[0, 4]].all()
    torch.testing.assert_close(density(points), values)
    torch.testing.assert_close(torch.autograd.grad(density(points).sum(), points)[0], slopes)


def test_bounds_that_follow_other_sites():
    def model():
        top = pyro.sample("top", dist.Exponential(1.0))
        pyro.sample("below", dist.Uniform(0.0, top))

    density = dg.LogDensity(model)
    points = torch.randn(6, 2)
    sites = density.constrain(points)
    torch.testing.assert_close(sites["below"], points[:, 0].exp() * points[:, 1].sigmoid())
    torch.testing.assert_close(density.unconstrain(sites), points)
    logistic = (points[:, 1].sigmoid() * (-points[:, 1]).sigmoid()).log()
    torch.testing.assert_close(density(points), points[:, 0] - sites["top"] + logistic)
    with pytest.raises(ValueError, match="'below' is outside"):
        density.unconstrain({"top": 1.0, "below": 2.0})


def test_a_subsampled_plate_counts_all_its_rows():
    def model(y, size):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=size) as rows:
            level = pyro.sample("level", dist.LogNormal(mean, 1.0))
            pyro.sample("y", dist.Normal(level, 1.0), obs=y[rows])

    y, points = torch.randn(23, dtype=torch.float64), torch.randn(3, 24, dtype=torch.float64)
    whole, batched = (dg.LogDensity(model, y, size) for size in (None, 2))
    torch.testing.assert_close(batched.value_and_grad(points), whole.value_and_grad(points))
    torch.testing.assert_close(batched.constrain(points), whole.constrain(points))


def test_changes_in_tensors_parameters_and_python_state_are_followed():
    y, settings = Y.clone(), {"weight": 1.0}

    def model():
        normal_mean(y + pyro.param("shift", torch.tensor(0.0)), settings["weight"])

    def slope():
        return density.value_and_grad(torch.ones(1))[1].item()

    density = dg.LogDensity(model)
    assert slope() == pytest.approx(3)
    y += 1
    assert slope() == pytest.approx(6)
    settings["weight"] = 3.0
    assert slope() == pytest.approx(4)
    pyro.get_param_store()["shift"] = torch.tensor(1.0)
    assert slope() == pytest.approx(7)
    with pytest.warns(dg.CaptureWarning, match="keeps changing"):
        for settings["weight"] in range(1, 12):
            assert slope() == pytest.approx(10 - settings["weight"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.random,
        lambda: np.random.default_rng(0).random,
        lambda: itertools.count().__next__,
    ],
)
def test_a_model_with_random_numbers_of_its_own_is_not_frozen(make):
    draw = make()
    density = dg.LogDensity(lambda: normal_mean(Y + draw()))
    with pytest.warns(dg.CaptureWarning, match="run for each point"):
        assert len(density(torch.zeros(5, 1)).unique()) == 5


def test_a_branch_on_a_latent_value_is_taken_at_each_point():
    density = dg.LogDensity(branching, torch.tensor(1.0))
    with pytest.warns(dg.CaptureWarning, match="branches"):
        right, left = density(torch.tensor([[1.0], [-1.0]]))
    assert right - left == pytest.approx(math.log(2))


def test_it_leaves_the_generator_alone():
    before = torch.get_rng_state()
    density = dg.LogDensity(blend, torch.tensor(0.0))
    density.value_and_grad(density.unconstrain(density.constrain(torch.zeros(1))))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d(torch.zeros(2)), r"\(1,\) or \(n, 1\).*\(2,\).*'rate' \(1\)"),
        (lambda d: d.value_and_grad(torch.zeros(2, 2, 1)), r"shape \(2, 2, 1\)"),
        (lambda d: d.constrain([0.0]), "a list"),
        (lambda d: d.unconstrain({"rate": 1.0, "rat": 1.0}), "'rat' is not"),
        (lambda d: d.unconstrain({}), "'rate' needs a value"),
        (lambda d: d.unconstrain({"rate": torch.ones(2, 3)}), "'rate' needs shape"),
        (lambda d: d.unconstrain({"rate": -1.0}), "'rate' is outside"),
        (lambda d: dg.LogDensity(lambda: pyro.sample("k", dist.Poisson(1.0))), "'k' is discrete"),
        (lambda d: dg.LogDensity(lambda: None), "no continuous latent site"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(dg.LogDensity(rate, torch.tensor(2.0)))


def test_a_value_that_is_read_after_the_start_fails_is_followed():
    class Settings:
        def __init__(self):
            self.shift = 0.0

    class Tilted(dist.Normal):
        def log_prob(self, value):
            if pyro.settings.get("validate_infer") and self.loc < 2:  # As at the start.
                raise FloatingPointError("a check that only validation makes")
            return settings.shift * self.loc

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 0.1))
        pyro.sample("y", Tilted(z, 1.0), obs=torch.tensor(0.0))

    settings = Settings()
    density, point = dg.LogDensity(model), torch.tensor([3.0])
    before = density(point)
    settings.shift = 1.0
    torch.testing.assert_close(density(point) - before, torch.tensor(3.0))
