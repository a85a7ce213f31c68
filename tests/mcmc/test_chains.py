"""The sampler against closed forms and by calibration, and its parts."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

import pyro_devguide as dg
from pyro_devguide.mcmc import SupervisedChains, Target
from pyro_devguide.mcmc.kernel import Trajectory
from pyro_devguide.mcmc.lockstep import LockStepKernel
from pyro_devguide.mcmc.metric import Metric, fit_metric, widest_spread
from pyro_devguide.mcmc.mixing import Mixing, sd_errors, suspects
from pyro_devguide.mcmc.native import NativeKernel
from pyro_devguide.rng import Streams
from tests.support.launches import counting
from tests.support.posteriors import errors, quiet_fit
from tests.support.sanitisers import run_sanitised


def started(model, *args):
    """Chains that know nothing of the posterior."""
    density = dg.LogDensity(model, *args)._current()
    chains, points = SupervisedChains(Target(density), Streams(0)), torch.randn(32, density.size)
    points = points.to(density.device, density.dtype)
    chains.start_from(points, density.value_and_grad(points)[1])
    return chains


@pytest.fixture(params=[NativeKernel, LockStepKernel])
def kernel(request, monkeypatch):
    """The tensor program takes the place of C, as it does on an accelerator."""

    def lock_step(target, points, streams):
        return LockStepKernel(target, points, Metric.diagonal(points[0]), streams)

    if request.param is LockStepKernel:
        monkeypatch.setattr("pyro_devguide.mcmc.chains.NativeKernel", lock_step)
    return request.param


def test_skewed_bounded_and_correlated_laws(kernel):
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
    assert type(chains.kernel) is kernel and "Python" not in chains.kernel.description
    assert not chains.outcomes().diverging.any()
    draws = {name: each.flatten(0, 1) for name, each in chains.sites().items()}
    for name, law in laws.items():
        assert max(errors(draws[name], law.mean, law.stddev)) < 0.1
    assert scipy.stats.kstest(draws["gamma"][::3], "gamma", (0.8, 0, 1 / 30)).pvalue > 0.001
    assert torch.corrcoef(draws["ridge"].T)[0, 1] == pytest.approx(0.999, abs=2e-4)


def normal(loc):
    pyro.sample("x", dist.Normal(loc, 1.0).to_event(1))


def test_half_a_period_reflects_a_normal_and_a_wild_step_diverges(kernel):
    chains = started(normal, torch.zeros(3).double())
    start, metric = chains.position, Metric.diagonal(torch.ones(3).double())
    half_turn = Trajectory(metric, np.full(8, np.pi / 200), 1000, np.pi, False, False)
    block = chains.kernel.run(start, half_turn, 0, 1)
    torch.testing.assert_close(block.points[0], -start, rtol=0, atol=1e-3)
    torch.testing.assert_close(block.gradients, -block.points)
    assert (block.outcome.n_steps == 200).all()
    wild = half_turn._replace(step_sizes=np.full(8, 50.0), duration=500.0, ends_at_a_turn=True)
    block = chains.kernel.run(start, wild, 0, 1)
    assert block.outcome.diverging.all() and torch.equal(block.points[0], start)


@pytest.mark.parametrize("duration", [0.0, 9.0])
def test_nuts_leaves_a_skewed_law_as_it_is_even_with_coarse_steps(duration):
    law = dist.Gamma(torch.tensor([2.0, 9.0]).double(), 1.0)
    target = Target(dg.LogDensity(lambda: pyro.sample("x", law.to_event(1)))._current())
    exact, metric = law.sample([4]).log(), Metric.diagonal(torch.ones(2).double())
    coarse = Trajectory(metric, np.full(4, 0.45), 31, duration, True, True)
    block = NativeKernel(target, exact, Streams(0)).run(exact, coarse, 0, 40_000)
    assert block.outcome.acceptance_rate.mean() < 0.9
    for column, shape in zip(block.points[::5].flatten(0, 1).exp().T, (2, 9), strict=True):
        assert scipy.stats.kstest(column, "gamma", (shape,)).pvalue > 0.001


@pytest.mark.usefixtures("no_inductor")
def test_chains_launch_a_graph_a_step_and_wait_for_the_host_once_a_block(gpu):
    chains = started(normal, torch.zeros(3).to(gpu))
    chains.advance()
    before = chains.steps
    with counting(gpu) as counts:
        chains.advance()
    assert counts == {"launches": chains.steps - before + 1, "syncs": 1}
    assert chains.position.device == gpu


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
@pytest.mark.parametrize("through", ["fit", "MCMC"])
def test_simulation_based_calibration(kernel, through):
    """The truth's rank among the draws is uniform (Talts et al., 2018), the likelihood's too."""
    ranks = []
    for seed in range(120):
        truth, y = trials()
        if through == "fit":
            draws = quiet_fit(trials, y, refine=True, seed=seed).draws(99)
        else:
            mcmc = dg.MCMC(dg.NUTS(trials), 330, 200, num_chains=3, disable_progbar=True)
            with warnings.catch_warnings(action="ignore", category=dg.FitWarning):
                mcmc.run(y)
            draws = {name: each[::10] for name, each in mcmc.get_samples().items()}
        ours, true = (
            [s["mean"], s["spread"], s["effect"][..., 0], fit.log_prob(y).sum(-1)]
            for s in (draws, truth)
            for fit in [dist.Binomial(20, logits=s["effect"])]
        )
        ranks.append([int((a < b).sum()) for a, b in zip(ours, true, strict=True)])
    for column in np.array(ranks).T:
        assert scipy.stats.chisquare(np.bincount(column // 10, minlength=10)).pvalue > 0.002


SANITISED = """
import pyro_devguide as dg
from tests.mcmc.test_chains import trials

y = trials()[1]
for kernel in (dg.NUTS(trials), dg.NUTS(trials, full_mass=True, max_tree_depth=2), dg.HMC(trials)):
    for data in (y, y.double()):
        dg.MCMC(kernel, 50, 120, num_chains=3, disable_progbar=True).run(data)
        assert "as native code" in kernel.explain()
print("clean")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "library"), [("address,undefined", "libasan.so"), ("thread", "libtsan.so")]
)
def test_under_sanitisers(kind, library, pytestconfig):
    script = f"import torch; torch.set_num_threads(2){SANITISED}"
    done = run_sanitised(kind, library, script, pytestconfig.rootpath)
    assert done.stdout.strip() == "clean" and not done.stderr, done.stderr
