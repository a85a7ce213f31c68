"""The sampler against closed forms and by calibration, and its parts."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

import pyro_devguide as dg
from pyro_devguide.mcmc import Chains, Target
from pyro_devguide.mcmc.hamiltonian import Hamiltonian
from pyro_devguide.mcmc.metric import fit_metric, widest_spread
from pyro_devguide.mcmc.mixing import Mixing, sd_errors, suspects
from pyro_devguide.rng import Streams
from tests.support.launches import counting
from tests.support.posteriors import errors, quiet_fit


def started(model, *args):
    """Chains that know nothing of the posterior."""
    density = dg.LogDensity(model, *args)
    chains, points = Chains(Target(density), Streams(0)), torch.randn(32, density.size)
    points = points.to(density.device, density.dtype)
    chains.start(points, density.value_and_grad(points)[1])
    return chains


def test_skewed_bounded_and_correlated_laws():
    factor = torch.tensor([[100.0, 0.0], [0.999, 0.045]])
    laws = {
        "gamma": dist.Gamma(0.8, 30.0),
        "shares": dist.Dirichlet(torch.tensor([1.0, 2.0, 9.0])),
        "ridge": dist.MultivariateNormal(torch.tensor([50.0, -1.0]), scale_tril=factor),
        "kink": dist.Laplace(3.0, 2.0),
    }
    chains = started(lambda: [pyro.sample(name, law) for name, law in laws.items()])
    while not chains.plan.finished:
        chains.advance()
    assert chains._kernel._leapfrog.backend.name == "native"
    assert not chains.outcomes().diverging.any()
    draws = {name: each.flatten(0, 1) for name, each in chains.sites().items()}
    for name, law in laws.items():
        assert max(errors(draws[name], law.mean, law.stddev)) < 0.1
    assert scipy.stats.kstest(draws["gamma"][::3], "gamma", (0.8, 0, 1 / 30)).pvalue > 0.001
    assert torch.corrcoef(draws["ridge"].T)[0, 1] == pytest.approx(0.999, abs=2e-4)


def normal(loc):
    pyro.sample("x", dist.Normal(loc, 1.0).to_event(1))


@pytest.mark.usefixtures("no_compiler")
def test_a_trajectory_follows_the_exact_flow_and_a_wild_one_diverges():
    start = torch.randn(8, 3, dtype=torch.float64)
    kernel = Hamiltonian(Target(dg.LogDensity(normal, 0 * start[0])), start)
    torch.manual_seed(1)
    time = 50 * kernel.transition(0.02, 50).step_size[:, None]
    torch.manual_seed(1)
    exact = start * time.cos() + torch.empty_like(start).normal_() * time.sin()
    torch.testing.assert_close(kernel.position, exact, rtol=0, atol=1e-3)
    before = kernel.position
    assert kernel.transition(50.0, 200).diverging.all() and torch.equal(kernel.position, before)


@pytest.mark.usefixtures("no_inductor")
def test_chains_launch_a_graph_a_step_and_wait_for_the_host_once_a_block(gpu):
    chains = started(normal, torch.zeros(3).to(gpu))
    chains.advance()
    before = chains.plan.steps
    with counting(gpu) as counts:
        chains.advance()
    assert counts == {"launches": chains.plan.steps - before + 1, "syncs": 1}
    assert chains.points().device == gpu


def test_the_metric_is_exact_for_a_normal_from_any_points():
    root = torch.randn(5, 5).double() * torch.logspace(-2, 2, 5).double()[:, None]
    covariance, points = root @ root.T, torch.rand(40, 5).double() * root.norm(dim=1)
    metric = fit_metric(points, -torch.linalg.solve(covariance, points.T).T)
    white = metric.whiten(root.T)
    torch.testing.assert_close(white.T @ white, torch.eye(5).double(), rtol=0, atol=0.02)
    torch.testing.assert_close(metric.gradient(metric.force(points)), points)


def test_the_widest_spread_is_not_that_of_chance():
    draws, direction = torch.randn(40, 8, 1000), torch.full((1000,), 1000**-0.5)
    assert widest_spread(draws) == pytest.approx(1, abs=0.2)
    assert widest_spread(draws + 5 * torch.randn(40, 8, 1) * direction) == pytest.approx(5, abs=1)


def test_the_worst_of_many_columns_are_suspected():
    draws = torch.randn(8, 400, 500)
    draws[0, :, 17] += 0.7
    draws[1, :, 99] *= 0.3
    draws[2, 100:180, 230] = -2.5
    draws[..., 300] = 1.0
    columns = suspects(draws, torch.ones(500, dtype=torch.bool))
    failing = columns[Mixing.of(draws[..., columns].numpy()).shortfall() > 1]
    assert failing.tolist() == [17, 99, 230]


def test_the_error_of_an_sd_is_its_scatter_even_if_draws_alternate_in_sign():
    sizes = torch.randn(8, 50, 300).abs().repeat_interleave(10, 1).double()
    draws = (sizes * (-1) ** torch.arange(500)[:, None]).numpy()
    assert sd_errors(draws).mean() == pytest.approx(draws.std((0, 1)).std(), rel=0.12)


def trials(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 6):
        effect = pyro.sample("effect", dist.Normal(mean, spread))
        y = pyro.sample("y", dist.Binomial(20, logits=effect), obs=y)
    return {"mean": mean, "spread": spread, "effect": effect}, y


@pytest.mark.slow
def test_simulation_based_calibration():
    """The truth's rank among the draws is uniform (Talts et al., 2018), the likelihood's too."""
    ranks = []
    for seed in range(150):
        truth, y = trials()
        draws = quiet_fit(trials, y, refine=True, seed=seed).draws(99)
        ours, true = (
            [s["mean"], s["spread"], s["effect"][..., 0], fit.log_prob(y).sum(-1)]
            for s in (draws, truth)
            for fit in [dist.Binomial(20, logits=s["effect"])]
        )
        ranks.append([int((a < b).sum()) for a, b in zip(ours, true, strict=True)])
    for column in np.array(ranks).T:
        assert scipy.stats.chisquare(np.bincount(column // 10, minlength=10)).pvalue > 0.002
