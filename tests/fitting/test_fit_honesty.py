"""A poor fit must say so, and a broken model must name its site."""

import math

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

import pyro_devguide as dg
from pyro_devguide.fitting.checks import psis
from pyro_devguide.model.vectorized import Vectorized
from tests.support.posteriors import quiet_fit, regression, regression_data


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.1])
def test_pareto_k_recovers_the_tail_shape(shape):
    sample = scipy.stats.genpareto.rvs(shape, size=200_000, random_state=0)
    weights, k = psis.smooth(torch.tensor(sample).log())
    assert k == pytest.approx(shape, abs=0.12)
    assert weights.sum().item() == pytest.approx(1.0)


def test_pareto_k_of_degenerate_weights():
    assert psis.smooth(torch.zeros(1000))[1] < 0.3
    assert psis.smooth(0.01 * torch.randn(8000) ** 3)[1] < 0.5
    assert psis.smooth(torch.full((1000,), math.nan))[1] == math.inf
    assert psis.smooth(1e4 * torch.randn(1000))[1] > 1


def two_modes(y):
    root = pyro.sample("root", dist.Normal(0.0, 3.0))
    pyro.sample("y", dist.Normal(root**2, 0.3), obs=y)


def heavy_tails(y):
    pyro.sample("x", dist.StudentT(2.5, y, 1.0))


def banana(y):
    point = pyro.sample("point", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.sample("y", dist.Normal(point[0] - point[1] ** 2, 0.3), obs=0 * y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (two_modes, "swap.*signs of 'root'"),
        (heavy_tails, "'x'.*refine"),
        (banana, "'point'.*refine"),
    ],
)
def test_posterior_that_no_gaussian_fits(model, message):
    with pytest.warns(dg.FitWarning, match=message):
        result = dg.fit(model, torch.tensor(4.0), refine=False)
    assert result.converged and not result.reliable


def test_mean_field_on_a_correlated_posterior():
    with pytest.warns(dg.FitWarning, match="'weights'.*refine=True"):
        result = dg.fit(regression, *regression_data(offset=5.0), guide=dg.AutoDiagonalNormal)
    assert result.converged and not result.reliable


def test_point_estimate():
    with pytest.warns(dg.FitWarning, match="point estimate"):
        result = dg.fit(regression, *regression_data(), guide=dg.AutoDelta)
    assert result.converged and not result.reliable


def test_too_few_steps():
    with pytest.warns(dg.FitWarning, match="not converged after 7 steps") as caught:
        result = dg.fit(regression, *regression_data(), max_steps=7, refine=False)
    assert not result.converged and not result.reliable
    assert caught[0].filename == __file__


def test_rare_bad_steps_are_skipped():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.factor("cliff", 0 * (3.8 - mean).log())
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    result = quiet_fit(model, torch.tensor(3.0), steps=300)
    assert 0 < result.losses.isnan().sum() < 150
    assert result.guide.median()["mean"].item() == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("guide", [None, dg.AutoDelta])
def test_missing_value_names_its_site(guide):
    x, y = regression_data()
    y[3] = math.nan
    with pytest.raises((ValueError, FloatingPointError), match="'y'"):
        dg.fit(regression, x, y, guide=guide)


def test_lasting_fault_names_its_site():
    x, y = regression_data()

    def spoil(run):
        y[0] = math.inf

    with pytest.raises((ValueError, FloatingPointError), match="'y'") as caught:
        dg.fit(regression, x, y, callbacks=spoil)
    assert "fit stopped at step" in caught.value.__notes__[-1]
    assert not [name for name in pyro.get_param_store() if name.startswith("dg.fit")]


def test_bad_gradient_names_its_site():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("kink", (0 * x).sqrt())

    with pytest.raises((ValueError, FloatingPointError), match=r"'kink'|'x'"):
        dg.fit(model)


def pareto(y):
    floor = pyro.sample("floor", dist.LogNormal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Pareto(floor, 1.0), obs=y)


@pytest.mark.parametrize("recordable", [True, False])
def test_the_density_keeps_validation(recordable):
    """Past the least datum, a Pareto's formula is still finite."""
    density = Vectorized(
        lambda floor: [dist.Pareto(floor[0], 1.0).log_prob(torch.tensor(20.0))],
        independent=False,
        recordable=recordable,
    )
    floors = torch.tensor([10.0, 30.0, 25.0, 5.0])
    density.prepare([floors[1:2]])
    for _ in range(400 if recordable else 1):  # By when it is compiled.
        values, slopes = density.value_and_grad(floors[:, None], ())
        possible = torch.where(floors < 20, floors, torch.nan)
        torch.testing.assert_close(values.float(), (possible / 400).log(), equal_nan=True)
        torch.testing.assert_close(slopes[:, 0], 1 / possible, equal_nan=True)
    assert [each.can_be_called for each in density._maps.values()] == [True] * recordable


def test_a_guide_is_never_reliable_for_a_posterior_that_ends_at_a_bound():
    y = torch.tensor([20.0, 50, 30, 110])
    with pytest.warns(dg.FitWarning, match="'floor'"):
        result = dg.fit(pareto, y, max_steps=300, refine=False)
    assert not result.reliable and result.draws()["floor"].median() < 20

    def crossing(y):
        pyro.sample("floor", dist.LogNormal(pyro.param("loc", torch.tensor(2.8)), 0.2))

    with pytest.warns(dg.FitWarning, match=r"no density at 1\d% .*'floor'"):
        dg.fit(pareto, y, guide=crossing, steps=0)


@pytest.mark.parametrize("seed", range(3))
def test_the_slight_skew_of_a_regressions_noise_raises_no_alarm(seed):
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        noise = pyro.sample("noise", dist.HalfNormal(10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    x = torch.randn(200)
    result = dg.fit(model, x, x + torch.randn(200), seed=seed)
    assert result.reliable and result.method == "variational"
    assert not result.loo().influential()


def test_pareto_k_is_that_of_the_guides_own_weights_even_where_wider_draws_clear_it():
    law = dist.Gamma(21.0, 1.0)
    result = dg.fit(lambda: pyro.sample("x", law))
    normal = dist.LogNormal(*result.guide._loc_scale())
    draws = normal.sample((8000,))
    own = psis.smooth((law.log_prob(draws) - normal.log_prob(draws))[:, 0])[1]
    assert result.reliable and min(own, result.pareto_k) > 0.7


def test_predictions_from_invalid_parameters_are_reported():
    def model(spread, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, spread), obs=y)

    result = dg.fit(model, torch.tensor(1.0), torch.tensor(0.5))
    assert result.backend == "native"
    with pytest.warns(dg.FitWarning, match="50 of 50 draws.*scale"):
        result.predictive(50, torch.tensor(-1.0))
