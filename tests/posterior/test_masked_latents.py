"""Latent entries that a mask switches off must not disturb the rest of the posterior."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_devguide as dg

pytestmark = pytest.mark.usefixtures("no_compiler")

Y = torch.linspace(-1, 3, 12, dtype=torch.float64)
SEEN = torch.arange(12) % 3 > 0


def missing_values(y, seen):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 2**0.5), obs=y, obs_mask=seen)


def masked_block(y, seen):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)), poutine.mask(mask=seen):
        level = pyro.sample("level", dist.LogNormal(mean, 1.0))
        pyro.sample("y", dist.Normal(level.log(), 1.0), obs=y)


def masked_event(y, seen):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    level = pyro.sample("level", dist.Normal(mean, 1.0).expand(y.shape).mask(seen).to_event(1))
    pyro.sample("y", dist.Normal(level, 1.0).mask(seen).to_event(1), obs=y)


def assert_exact(result):
    """In each model a seen row is Normal(mean, sqrt(2))."""
    precision = 1 + SEEN.sum().item() / 2
    draws = result.draws(20_000, sites=["mean"])["mean"]
    assert draws.mean().item() == pytest.approx(Y[SEEN].sum().item() / 2 / precision, abs=0.03)
    assert draws.std().item() == pytest.approx(precision**-0.5, rel=0.05)
    evidence = dist.MultivariateNormal(0 * Y[SEEN], 2 * torch.eye(8).double() + 1).log_prob(Y[SEEN])
    assert result.elbo == pytest.approx(evidence.item(), abs=0.1)
    assert result.reliable


@pytest.mark.parametrize(
    "model",
    [
        missing_values,
        pytest.param(masked_block, marks=pytest.mark.slow),
        pytest.param(masked_event, marks=pytest.mark.slow),
    ],
)
def test_the_posterior_and_evidence_are_those_of_the_seen_rows(model, device):
    assert_exact(dg.fit(model, Y.to(device), SEEN.to(device)))


@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
@pytest.mark.parametrize("options", [{"batch_size": 6}, {"guide": dg.AutoNormal}])
def test_with_other_options(options):
    result = dg.fit(masked_block, Y, SEEN, **options)
    draws = result.draws(5000)
    assert draws["mean"].mean().item() == pytest.approx(Y[SEEN].sum().item() / 10, abs=0.07)
    assert draws["level"][:, ~SEEN].log().std().item() == pytest.approx(1, rel=0.1)
    assert result.predictive(3)["y"].shape == (3, 12)


def test_a_mask_that_stands_for_a_flat_prior_stays_flat():
    def model(y, has_prior):
        with pyro.plate("rows", len(y)):
            level = pyro.sample("level", dist.Normal(0.0, 1.0).mask(has_prior))
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    mean = dg.fit(model, Y, SEEN).draws(20_000)["level"].mean(0)
    torch.testing.assert_close(mean, torch.where(SEEN, Y / 2, Y), atol=0.05, rtol=0)


def test_a_guide_that_has_the_same_mask_is_given_the_model_as_it_is():
    def guide(y, seen):
        loc, scale = pyro.param("loc", y.new_zeros(2)), pyro.param("log_sd", y.new_zeros(2)).exp()
        mean = pyro.sample("mean", dist.Normal(loc[0], scale[0]))
        with pyro.plate("rows", len(y)), poutine.mask(mask=seen):
            pyro.sample("level", dist.LogNormal((mean + y) / 2 + loc[1], scale[1]))

    assert_exact(dg.fit(masked_block, Y, SEEN, guide=guide))
