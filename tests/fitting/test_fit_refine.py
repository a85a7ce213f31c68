"""When ``fit`` goes on with chains, and what the result then is."""

import math
import signal

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from pyro_devguide.mcmc import supervised
from tests.support.posteriors import (
    SCHOOLS,
    errors,
    quiet_fit,
    quietly,
    regression,
    regression_data,
    regression_errors,
    schools,
    schools_posterior,
)

X, Y = regression_data()


@pytest.fixture(scope="module")
def result():
    return dg.fit(schools, *SCHOOLS)


def test_a_funnel_is_sampled(result):
    assert (result.method, result.reliable, result.converged) == ("mcmc", True, True)
    assert max(errors(result.draws(4000)["tau"], *schools_posterior()[:2])) < 0.1
    assert list(result.draws(2)) == ["mu", "tau", "effect"]
    assert result.predictive(5)["y"].shape == result.predictive(5, *SCHOOLS)["y"].shape


def test_the_summary_and_the_tree_have_the_chains(result):
    table, tree = result.summary(), result.to_datatree()
    assert list(table.columns[-3:]) == ["ess_bulk", "ess_tail", "r_hat"]
    assert table["r_hat"].max() <= 1.01 and table[["ess_bulk", "ess_tail"]].min().min() >= 400
    assert tree["posterior"]["tau"].mean() == pytest.approx(table.loc["tau", "mean"], rel=1e-5)
    assert not tree["sample_stats"]["diverging"].any()
    # A rejected proposal repeats a draw, which shows that they are in their chains' order.
    repeats = [np.diff(x) == 0 for x in (tree["posterior"]["mu"], tree["sample_stats"]["lp"])]
    assert repeats[0].any() and (repeats[0] == repeats[1]).mean() > 0.99
    thinned = result.to_datatree(80)
    assert thinned["posterior_predictive"]["y"].shape == (8, 10, 8)
    assert thinned["sample_stats"]["energy"].shape == (8, 10)


def test_a_saved_result_keeps_its_chains(result, tmp_path):
    result.save(path := tmp_path / "fit.pt")
    assert torch.load(path, weights_only=True)["version"] == 3
    loaded = dg.load_fit(path, schools, *SCHOOLS)
    assert (loaded.method, loaded.reliable) == ("mcmc", True)
    torch.testing.assert_close(loaded.draws(9, seed=1), result.draws(9, seed=1))
    torch.testing.assert_close(loaded.guide.median(), result.guide.median())


@pytest.mark.parametrize(("transitions", "method"), [(30, "variational"), (190, "mcmc")])
def test_ctrl_c_and_resuming_retrace_the_chains(result, transitions, method):
    def interrupt(run):
        if run.chains is not None and run.chains.transitions == transitions:
            signal.raise_signal(signal.SIGINT)

    with pytest.warns(dg.FitWarning, match="Resume"):
        stopped = dg.fit(schools, *SCHOOLS, callbacks=interrupt)
    assert stopped.interrupted and stopped.method == method
    torch.testing.assert_close(stopped.resume().draws(9, seed=1), result.draws(9, seed=1))


@pytest.mark.parametrize(
    "options",
    [{"refine": False}, {"steps": 50}, {"guide": dg.AutoNormal}, {"elbo": dg.Trace_ELBO()}],
)
def test_some_fits_are_left_alone(options):
    cap = {} if "steps" in options else {"max_steps": 50}
    with pytest.warns(dg.FitWarning, match="not converged"):
        assert dg.fit(schools, *SCHOOLS, **cap, **options).method == "variational"


def test_a_guide_that_passes_is_enough():
    assert dg.fit(regression, X, Y).method == "variational"


def test_chains_go_on_from_any_guide_when_asked(capsys):
    result = dg.fit(regression, X, Y, guide=dg.AutoDelta, refine=True, progress=True)
    assert result.method == "mcmc" and max(regression_errors(result, X, Y)) < 0.08
    assert "draws a chain" in capsys.readouterr().err


def test_enumerated_and_deterministic_sites_follow_the_chains():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        pyro.deterministic("rest", 1 - share)
        kind = pyro.sample("kind", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(kind, 1.0), obs=y)

    draws = dg.fit(model, torch.tensor(0.5), refine=True).draws(3000)
    torch.testing.assert_close(draws["rest"], 1 - draws["share"])
    assert draws["share"][draws["kind"] == 1].mean() == pytest.approx(2 / 3, abs=0.03)


def coin(x, y):
    pyro.sample("heads", dist.Bernoulli(0.5))


def branching(x, y):
    if pyro.sample("mean", dist.Normal(0.0, 1.0)) > 0:
        pyro.factor("bonus", torch.tensor(1.0))


def noisy(x, y):
    pyro.sample("mean", dist.Normal(torch.randn(()), 1.0))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (regression, {"batch_size": 10}, "minibatches"),
        (
            coin,
            {"guide": lambda x, y: coin(pyro.param("p", torch.zeros(())), y)},
            "'heads' is disc",
        ),
        (branching, {}, "branches on a value"),
        (noisy, {}, "random numbers"),
        (regression, {"refine": "yes"}, "refine must be"),
    ],
)
def test_refine_says_why_it_cannot_work(model, options, reason):
    with pytest.raises(ValueError, match=reason):
        dg.fit(model, X, Y, **{"refine": True, **options})


@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
def test_chains_can_be_steered_and_asked_for_more(tmp_path):
    options = {"chains": 3, "draws": 300, "target_accept": 0.97, "init": {"tau": 1}}
    result = dg.fit(schools, *SCHOOLS, **options)
    tree = result.to_datatree(predictive=False)
    assert tree["posterior"]["tau"].shape == (3, 100)
    assert tree["sample_stats"]["acceptance_rate"].mean() > 0.95
    result.save(tmp_path / "fit.pt")
    more = dg.load_fit(tmp_path / "fit.pt", schools, *SCHOOLS, **options).resume(draws=3000)
    later = more.to_datatree(predictive=False)["posterior"]["tau"].values
    assert later.shape == (3, 1000) and (later[:, :100] == tree["posterior"]["tau"].values).all()
    assert more.reliable and not result.reliable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains"),
        ({"draws": 5}, "draws counts all 8 chains"),
        ({"target_accept": 1.5}, "target_accept"),
        ({"draws": 500, "refine": False}, "draws is for MCMC"),
        ({"init": {"tua": 1.0}}, "init names 'tua'"),
        ({"init": {"tau": -1.0}}, "init for 'tau' is outside"),
        ({"init": {"tau": [1.0, 2.0]}}, "init for 'tau' must be"),
    ],
)
def test_bad_steering(options, message):
    with pytest.raises(ValueError, match=message):
        dg.fit(schools, *SCHOOLS, **options)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(supervised, "_LARGEST_BUDGET", 2500)


@pytest.mark.usefixtures("small_budget")
def test_chains_that_diverge_are_never_reliable():
    def hidden_funnel():
        neck = pyro.sample("neck", dist.Normal(0.0, 3.0))
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([5]).to_event(1).mask(False))
        pyro.factor("prior", dist.Normal(0.0, neck.exp()).log_prob(x).sum())

    with pytest.warns(dg.FitWarning, match="diverged, at unusual values of .*'neck'"):
        result = dg.fit(hidden_funnel, target_accept=0.7)
    assert result.method == "mcmc" and not result.reliable
    assert result.to_datatree(8)["sample_stats"]["diverging"].any()
    more = quietly(result.resume)
    assert more.state_dict()["chains"]["progress"][1] > 5000


@pytest.mark.slow
def test_a_local_level_whose_noise_may_vanish():
    def model(y):
        drift, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("drift", "noise"))
        level = torch.tensor(0.0)
        for t in range(len(y)):
            level = pyro.sample(f"level_{t}", dist.Normal(level, drift if t else 1.0))
            pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=y[t])

    y = ((0.5 * torch.randn(40)).cumsum(0) + 0.2 * torch.randn(40)).double()
    grid, t = torch.cartesian_prod(*[torch.arange(0.005, 1.2, 0.01).double()] * 2), torch.arange(40)
    drift, noise = grid.T[..., None, None]
    covariance = 1 + drift**2 * t.minimum(t[:, None]) + noise**2 * torch.eye(40)
    weights = (
        dist.MultivariateNormal(0 * y, covariance).log_prob(y) - (grid**2).sum(1) / 2
    ).softmax(0)
    mean, draws = weights @ grid, dg.fit(model, y).draws(4000)
    found = torch.stack([draws["drift"], draws["noise"]], 1)
    assert max(errors(found, mean, (weights @ (grid - mean) ** 2).sqrt())) < 0.1


@pytest.mark.slow
def test_twin_columns_share_a_shrunken_coefficient():
    def model(x, y):
        with pyro.plate("columns", 2):
            beta = pyro.sample("beta", dist.Normal(0.0, pyro.sample("local", dist.HalfNormal(1.0))))
        pyro.sample("y", dist.Normal(x @ beta, 0.1).to_event(1), obs=y)

    x = torch.randn(100, 1).double().expand(100, 2)
    result = dg.fit(model, x, 2 * x[:, 0])
    assert result.state_dict()["chains"]["coordinates"]["coupled"] == "beta"
    # The prior of each coefficient is that of a product of two normals.
    beta = torch.arange(-7.9995, 10, 0.001).double()
    weights = math.prod(torch.special.modified_bessel_k0(b.abs()) for b in (beta, 2 - beta))
    sd = (weights @ (beta - 1) ** 2 / weights.sum()).sqrt()
    assert max(errors(result.draws(4000)["beta"], 1.0, sd)) < 0.1
    torch.testing.assert_close(result.resume().draws(5, seed=0), result.draws(5, seed=0))


def test_advice_names_only_what_the_model_can_use():
    def unbounded():
        pyro.sample("count", dist.Poisson(3.0))

    def noisy(y):
        scale = pyro.sample("scale", dist.HalfCauchy(1.0))
        pyro.sample("y", dist.Normal(1e-6 * torch.randn(()), scale), obs=y)

    with pytest.raises(ValueError, match="no bound") as caught:
        dg.fit(unbounded)
    assert "infer=" not in str(caught.value)
    problems = " ".join(quiet_fit(noisy, torch.tensor(1.0), guide=dg.AutoNormal, steps=0).problems)
    assert "draws random numbers" in problems and "refine=True" not in problems
