"""``fit`` with no options, against closed forms."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO

import pyro_devguide as dg
from pyro_devguide.model.survey import Survey
from pyro_devguide.posterior.enumeration import default_elbo
from tests.support import posteriors
from tests.support.posteriors import errors, quiet_fit, regression, regression_data


def test_conjugate_regression(device):
    x, y = (part.to(device) for part in regression_data())
    result = dg.fit(regression, x, y)
    assert result.converged and result.reliable and result.pareto_k < 0.7
    assert max(posteriors.regression_errors(result, x, y)) < 0.04
    assert isinstance(result.guide, dg.AutoMultivariateNormal)
    draws = result.draws(3)["weights"]
    assert (draws.device, draws.dtype, draws.shape) == (x.device, x.dtype, (3, 3))

    x, y = x.cpu(), y.cpu()
    marginal = dist.MultivariateNormal(0 * y, 1e6 * x @ x.T + 0.25 * torch.eye(len(y)))
    assert result.elbo == pytest.approx(float(marginal.log_prob(y)), abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_scaling_and_collinearity(dtype):
    x, y = regression_data(200, scales=(1e-2, 1.0, 1e4), offset=100.0, dtype=dtype)
    result = dg.fit(regression, x, y)
    assert max(posteriors.regression_errors(result, x, y)) < 0.05


def test_constrained_sites():
    def model(counts, waits):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        rate = pyro.sample("rate", dist.Gamma(0.001, 0.001))
        pyro.sample("counts", dist.Multinomial(100, shares), obs=counts)
        with pyro.plate("waits", len(waits)):
            pyro.sample("wait", dist.Exponential(rate), obs=waits)

    counts, waits = torch.tensor([20.0, 50, 30]), torch.full((80,), 3e4)
    draws = dg.fit(model, counts, waits).draws(20_000)
    exact = {"shares": dist.Dirichlet(1 + counts), "rate": dist.Gamma(80.001, waits.sum())}
    for name, law in exact.items():
        assert max(errors(draws[name], law.mean, law.stddev)) < 0.05


def test_flat_prior():
    def model(y):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        with_noise = dist.Normal(pyro.sample("mean", flat), 2.0)
        pyro.sample("y", with_noise.expand([4]).to_event(1), obs=y)

    result = dg.fit(model, torch.tensor([1000.0, 1001, 1002, 1003]))
    assert max(errors(result.draws(20_000)["mean"], 1001.5, 1.0)) < 0.04


@pytest.mark.slow
def test_model_that_branches_on_a_latent_value():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0 if mean.item() < 100 else 2.0), obs=y)

    result = quiet_fit(model, torch.tensor(2.0), steps=30)
    assert max(errors(result.draws(800)["mean"], 1.0, math.sqrt(0.5))) < 0.12


@pytest.mark.parametrize("length", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_state_space_loop_matches_kalman_smoother(length):
    y = (0.2 * torch.randn(length)).cumsum(0) + 0.5 * torch.randn(length)
    result = quiet_fit(posteriors.random_walk, y, refine=False)
    means, sds = posteriors.kalman_smoother(y)
    table = result.summary(8000)
    assert list(table.index) == [f"x[{t}]" for t in range(length)]
    assert result.converged
    assert ((torch.tensor(table["mean"].to_numpy()) - means) / sds).abs().max() < 0.06
    # A full-rank guide is exact. The long chain's low-rank one is too narrow, and must say so.
    sds_match = (torch.tensor(table["sd"].to_numpy()) / sds).log().abs().max() < 0.05
    assert result.reliable == sds_match == (length == 40)


@pytest.mark.parametrize(
    ("rows", "family"),
    [
        (600, dg.AutoLowRankMultivariateNormal),
        pytest.param(20_001, dg.AutoDiagonalNormal, marks=pytest.mark.slow),
    ],
)
def test_large_models_get_no_square_matrix(rows, family):
    y = torch.randn(rows)
    result = quiet_fit(posteriors.local_means, y)
    assert type(result.guide) is family
    assert sum(p.numel() for p in result.guide.parameters()) <= 10 * rows
    low, median, high = result.guide.quantiles([0.158655, 0.5, 0.841345])["mean"]
    assert (median - 0.8 * y).abs().max() < 0.02
    assert ((high - low) / 2 / math.sqrt(0.2)).log().abs().max() < 0.05


def test_funnel_is_not_started_at_its_neck():
    def centred(y):
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        with pyro.plate("groups", len(y)):
            mean = pyro.sample("mean", dist.Normal(0.0, spread))
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = math.sqrt(3.0) * dist.Normal(0.0, 1.0).icdf((torch.arange(30.0) + 0.5) / 30)
    grid = torch.linspace(0.001, 6, 3000)
    log_likelihood = dist.Normal(0.0, (1 + grid**2).sqrt()).log_prob(y[:, None]).sum(0)
    weights = (log_likelihood + dist.HalfCauchy(1.0).log_prob(grid)).softmax(0)
    mean = weights @ grid
    sd = (weights @ (grid - mean) ** 2).sqrt()
    assert max(errors(quiet_fit(centred, y).draws(20_000)["spread"], mean, sd)) < 0.2


@pytest.mark.slow
def test_model_parameters_maximise_the_evidence():
    def model(y):
        centre = pyro.param("centre", torch.tensor(0.0))
        spread = pyro.param("spread", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("groups", len(y)):
            mean = pyro.sample("mean", dist.Normal(centre, spread))
            pyro.sample("y", dist.Normal(mean, 10.0), obs=y)

    y = 5000 + 30 * torch.randn(20)
    assert dg.fit(model, y).converged
    assert pyro.param("centre").item() == pytest.approx(y.mean().item(), abs=0.3)
    assert pyro.param("spread").item() == pytest.approx((y.var(False) - 100).sqrt().item(), 0.02)


def test_model_with_only_parameters():
    def model(y):
        mean = pyro.param("mean", torch.tensor(0.0))
        sd = pyro.param("sd", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, sd), obs=y)

    y = 300 + 2 * torch.randn(50)
    result = dg.fit(model, y)
    assert pyro.param("mean").item() == pytest.approx(y.mean().item(), abs=0.03)
    assert pyro.param("sd").item() == pytest.approx(y.std(False).item(), rel=0.02)
    assert result.draws(5) == {} and result.predictive(5)["y"].shape == (5, 50)


def mixture(y, infer):
    share = pyro.sample("share", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(y)):
        kind = pyro.sample("kind", dist.Bernoulli(share), infer=infer)
        pyro.sample("y", dist.Normal(3 * kind, 1.0), obs=y)


def test_enumerated_sites_are_summed_out_and_drawn():
    y = torch.randn(80) + 3 * (torch.rand(80) < 0.3)
    draws = dg.fit(mixture, y, {"enumerate": "parallel"}).draws(8000)
    grid = torch.linspace(0.001, 0.999, 999)[:, None]
    zero, one = (dist.Normal(mean, 1.0).log_prob(y).exp() for mean in (0.0, 3.0))
    likelihoods = (1 - grid) * zero + grid * one
    weights = likelihoods.log().sum(1).softmax(0)
    mean = weights @ grid
    assert max(errors(draws["share"], mean, (weights @ (grid - mean) ** 2).sqrt())) < 0.06
    assert (draws["kind"].mean(0) - weights @ (grid * one / likelihoods)).abs().max() < 0.03


def test_an_enumerated_parent_of_a_continuous_site_is_drawn():
    def model(y):
        with pyro.plate("rows", len(y)):
            kind = pyro.sample("kind", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            level = pyro.sample("level", dist.Normal(kind, 1.0))
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    y = torch.tensor([-2.0, 0.5, 3.0])
    odds = 0.3 / 0.7 * ((y**2 - (y - 1) ** 2) / 4).exp()
    kind = dg.fit(model, y).draws(8000)["kind"]
    assert (kind.mean(0) - odds / (1 + odds)).abs().max() < 0.03


def test_enumerated_chain_has_pyros_loss_and_gradient():
    def chain(y):
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
        with pyro.plate("sequences", len(y)), pyro.poutine.scale(scale=2.0):
            state = 0
            for t in pyro.markov(range(y.shape[1])):
                law = dist.Categorical(moves[state])
                state = pyro.sample(f"state_{t}", law, infer={"enumerate": "parallel"})
                pyro.sample(f"y_{t}", dist.Normal(state.float(), 0.5), obs=y[:, t])

    y, results = torch.randn(2, 4), []
    guide = dg.AutoDiagonalNormal(chain).initialize(y)
    for elbo in (default_elbo(Survey.of(chain, [y], {})), TraceEnum_ELBO(max_plate_nesting=1)):
        torch.manual_seed(0)
        loss = elbo.differentiable_loss(chain, guide, y)
        results.append((loss, *torch.autograd.grad(loss, list(guide.parameters()))))
    torch.testing.assert_close(*results)


def test_other_discrete_sites_get_advice():
    with pytest.raises(ValueError, match=r"'kind' is discrete.*enumerate"):
        dg.fit(mixture, torch.randn(5), {})
