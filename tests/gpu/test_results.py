"""Densities, chains, predictions and log-likelihoods stay on the data's device and are right."""

from importlib.util import find_spec

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.launches import counting
from tests.support.posteriors import errors, quiet_fit

pytestmark = pytest.mark.usefixtures("no_inductor")

GROUP = torch.arange(3).repeat(6)
Y = GROUP + torch.linspace(-1, 1, 18, dtype=torch.float64)


def by_group(groups, group, y=None):
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.001))  # All but fixed, for a closed form.
    with pyro.plate("groups", groups):
        level = pyro.sample("level", dist.Normal(0.0, spread))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(level[group], 1.0), obs=y)


LEVELS = dist.Normal(Y.view(6, 3).sum(0) / 7, 7**-0.5)
LEFT_OUT = dist.Normal((7 * LEVELS.mean[GROUP] - Y) / 6, (1 + 1 / 6) ** 0.5).log_prob(Y)


@pytest.mark.parametrize("refine", [False, True], ids=["guide", "chains"])
def test_all_that_a_result_gives_is_placed_and_right(gpu, refine, tmp_path):
    args = 3, GROUP.to(gpu), Y.to(gpu)
    quiet_fit(by_group, *args, refine=refine).save(tmp_path / "fit.pt")
    result = dg.load_fit(tmp_path / "fit.pt", by_group, *args)
    levels, terms = result.draws(4000)["level"], result.log_likelihood(4000)["y"]
    new = result.predictive(4000, 4, torch.tensor([2, 3]).to(gpu), keep=["level"])["y"]
    assert {(each.device, each.dtype) for each in (levels, terms, new)} == {(gpu, Y.dtype)}

    assert max(errors(levels, LEVELS.mean, LEVELS.stddev)) < 0.1
    expected = dist.Normal(LEVELS.mean[GROUP], 1.0).log_prob(Y) - 0.5 / 7
    torch.testing.assert_close(terms.cpu().mean(0), expected, atol=0.05, rtol=0)
    mean, variance = torch.tensor([[LEVELS.mean[2], 0], [1 + 1 / 7, 2]])
    assert max(errors(new, mean, variance.sqrt())) < 0.1
    torch.testing.assert_close(result.loo().pointwise.cpu().double(), LEFT_OUT, atol=0.05, rtol=0)
    if find_spec("xarray"):
        assert result.to_datatree(80, prior=True)["log_likelihood"]["y"].size == 80 * len(Y)


def test_a_log_density_is_the_cpus_and_never_waits(gpu):
    here, there = (dg.LogDensity(by_group, 3, GROUP.to(d), Y.to(d)) for d in ("cpu", gpu))
    points = 0.001 * torch.randn(8, here.size, dtype=Y.dtype)
    moved = points.to(gpu)
    for _ in range(3):
        found = there.value_and_grad(moved)
    assert {each.device for each in found} == {gpu}
    torch.testing.assert_close([each.cpu() for each in found], [*here.value_and_grad(points)])
    with counting(gpu) as counts:
        there.value_and_grad(moved)
    assert not counts["syncs"]


def test_batched_predictive_draws_are_placed(gpu):
    model = dg.placed(by_group, dtype=Y.dtype)
    draws = dg.Predictive(model, num_samples=4000)(3, GROUP.to(gpu))["y"]
    assert (draws.device, draws.dtype) == (gpu, Y.dtype)
    assert max(errors(draws, 0.0, 2**0.5)) < 0.1
