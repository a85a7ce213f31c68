"""Functions without ``test_`` in their names run on each of two ranks."""

import os
import signal
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pyro_devguide as dg
from tests.support.ranks import rank

ROWS = 101
X = torch.stack([torch.ones(ROWS), torch.linspace(-1, 3, ROWS)], 1).double()
# The rows are sorted and the line bends, so neither half has the posterior of the whole.
Y = X[:, 1].square() + X[:, 1].mul(9).cos()
PRIOR = 0.2  # Tight enough that counting it twice would show.
QUIET_ELBO = dg.SurrogateELBO(sticking_the_landing=True)  # It converges in few steps.


def regression(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, PRIOR).expand([2]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ weights, 1.0), obs=y)


def effects(y):
    centre = pyro.sample("centre", dist.Normal(0.0, PRIOR))
    with pyro.plate("rows", len(y)):
        effect = pyro.sample("effect", dist.Normal(centre, 1.0))
        pyro.sample("y", dist.Normal(effect, 0.5), obs=y)


def exact_regression():
    covariance = torch.linalg.inv(torch.eye(2) / PRIOR**2 + X.T @ X)
    marginal = dist.MultivariateNormal(0 * Y, torch.eye(ROWS) + PRIOR**2 * X @ X.T)
    return covariance @ X.T @ Y, covariance.diagonal().sqrt(), float(marginal.log_prob(Y))


class OwnGaussian(dg.AutoMultivariateNormal):
    """``fit`` trains a subclass in its own parameters."""


def outcome(result, site):
    draws = result.draws(20_000, seed=0)[site]
    facts = {name: getattr(result, name) for name in ("steps", "elbo", "pareto_k", "problems")}
    return facts | {"mean": draws.mean(0).tolist(), "sd": draws.std(0).tolist()}


def quiet_fit(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.FitWarning)
        return dg.fit(*args, **options)


def fit_regression(loader=False, **options):
    args = [DataLoader(TensorDataset(X, Y), 51, shuffle=True)] if loader else [X, Y]
    result = quiet_fit(regression, *args, shard="rows", seed=3 + rank(), **options)
    return outcome(result, "weights")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.03),
        pytest.param({"guide": OwnGaussian, "elbo": QUIET_ELBO}, 0.1, marks=pytest.mark.slow),
        ({"elbo": QUIET_ELBO}, 0.1),
        pytest.param({"batch_size": 33}, 0.15, marks=pytest.mark.slow),
        pytest.param({"loader": True}, 0.2, marks=pytest.mark.slow),
    ],
    ids=["default", "guide", "elbo", "minibatches", "loader"],
)
@pytest.mark.slow
def test_the_posterior_and_its_diagnosis_are_right_and_alike(ranks, options, tolerance):
    found, other = ranks(fit_regression, **options)
    assert found == other
    mean, sd, log_evidence = exact_regression()
    assert ((torch.tensor(found["mean"]) - mean).abs() < tolerance * sd).all()
    assert ((torch.tensor(found["sd"]) / sd).log().abs() < tolerance).all()
    assert found["elbo"] == pytest.approx(log_evidence, abs=tolerance)
    assert not found["problems"]


def fit_effects(**options):
    return outcome(quiet_fit(effects, Y[::5], shard="rows", **options), "effect")


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"batch_size": 7}, marks=pytest.mark.slow)],
    ids=["all rows", "minibatches"],
)
def test_every_rank_has_every_local_latent(ranks, options):
    found, other = ranks(fit_effects, **options)
    assert found == other
    y = Y[::5]
    prior = torch.eye(len(y), dtype=y.dtype) + PRIOR**2
    covariance = torch.linalg.inv(prior.inverse() + 4 * torch.eye(len(y)))
    sd = covariance.diagonal().sqrt()
    assert ((torch.tensor(found["mean"]) - 4 * covariance @ y).abs() < 0.15 * sd).all()
    assert ((torch.tensor(found["sd"]) / sd).log().abs() < 0.15).all()


def with_network():
    pyro.set_rng_seed(rank())
    line = torch.nn.Linear(1, 1, bias=False).double()

    def model(x, y):
        shift = pyro.sample("shift", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(shift + pyro.module("line", line)(x)[:, 0], 1.0), obs=y)

    quiet_fit(model, X[:, 1:].clone(), Y, shard="rows")
    return line.weight.item()


@pytest.mark.slow
def test_a_network_that_starts_differently_on_each_rank_ends_alike(ranks):
    first, second = ranks(with_network)
    assert first == second
    assert first == pytest.approx(float(torch.linalg.lstsq(X, Y[:, None]).solution[1]), abs=0.02)


def stop_and_resume(how):
    def on_second_rank(run):
        if rank() == 1 and run.step == 20:
            run.stop() if how == "callback" else os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = {"shard": "rows", "steps": 60, "guide": dg.AutoNormal}
    stopped = quiet_fit(effects, Y[:9], callbacks=on_second_rank, **options)
    state = stopped.state_dict() if rank() == 0 else None  # Only rank 0's is read.
    resumed = quiet_fit(effects, Y[:9], resume=state, **options)
    return (
        stopped.steps,
        stopped.interrupted,
        resumed.losses,
        quiet_fit(effects, Y[:9], **options).losses,
    )


@pytest.mark.parametrize("how", ["callback", "interrupt"])
@pytest.mark.slow
def test_one_rank_stops_both_and_they_resume_on_the_same_path(ranks, how):
    for steps, interrupted, resumed, unbroken in ranks(stop_and_resume, how):
        assert (steps, interrupted) == (20, True)
        torch.testing.assert_close(resumed, unbroken)


def short_fit(device):
    x, y = X.to(device), Y.to(device)
    result = quiet_fit(regression, x, y, shard="rows", steps=10, batch_size=51)
    return result.draws(4000)["weights"].device.type, result.guide.median()["weights"].cpu()


def test_fit_on_each_device(ranks, device):
    mean, sd, _ = exact_regression()
    for place, median in ranks(short_fit, str(device)):
        assert place == device.type
        assert ((median - mean).abs() < sd).all()


def failures():
    def on_second_rank(run):
        if rank() == 1:
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        dg.fit(regression, X, Y, shard="rows", callbacks=on_second_rank)
    with pytest.raises(ValueError, match="no plate 'row'"):
        dg.fit(regression, X, Y, shard="row")
    with pytest.raises(ValueError, match="different data"):
        dg.fit(regression, X, Y + rank(), shard="rows")
    return True


def test_errors_reach_every_rank(ranks):
    assert all(ranks(failures))
