"""Every source of minibatches must lead to the posterior given all the rows."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_median
from torch.utils.data import DataLoader, TensorDataset

import pyro_devguide as dg
from pyro_devguide.data.minibatch import source
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.placement.choice import Request
from pyro_devguide.rng import Streams
from tests.support.posteriors import (
    local_means,
    quiet_fit,
    regression,
    regression_data,
    regression_errors,
)

X, Y = regression_data(103, scales=(0.1, 100.0), offset=2.0)


def prior(x):
    return pyro.sample("weights", dist.Normal(0.0, 1000.0).expand([x.shape[1]]).to_event(1))


def subsampled(x, y):
    weights = prior(x)
    with pyro.plate("rows", len(y), subsample_size=25) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ weights, 0.5), obs=y[rows])


def self_scaled(x, y):
    weights = prior(x)
    with pyro.plate("rows", len(Y), subsample_size=len(y)):
        pyro.sample("y", dist.Normal(x @ weights, 0.5), obs=y)


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=25, shuffle=True)


SOURCES = {
    "plate": (subsampled, (X, Y), None),
    "batch_size": (regression, (X, Y), 25),
    "loader": (regression, (loader(X, Y),), None),
    "scaled loader": (self_scaled, (loader(X, Y),), None),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_parts_add_up_to_the_whole_density(kind):
    model, args, batch_size = SOURCES[kind]
    density = TrainingDensity(
        source(model, (args, {}), batch_size, None, None, Streams(0)), Request(), init_to_median
    )
    points = torch.randn(4, 3, dtype=torch.float64)
    exact = dist.Normal(points @ X.T, 0.5).log_prob(Y).sum(1)
    exact += dist.Normal(0 * points, 1000.0).log_prob(points).sum(1)
    torch.testing.assert_close(density(points), exact)


@pytest.mark.parametrize(
    "kind", ["plate", "batch_size", pytest.param("loader", marks=pytest.mark.slow)]
)
def test_posterior_is_that_of_all_rows(kind):
    model, args, batch_size = SOURCES[kind]
    result = quiet_fit(model, *args, batch_size=batch_size)
    assert result.converged and result.pareto_k < 0.7
    assert max(regression_errors(result, X, Y)) < 0.12


@pytest.mark.parametrize("guide", [None, dg.AutoNormalMessenger])
def test_local_latents_cover_all_rows(guide):
    y = torch.linspace(-3, 3, 22)
    result = quiet_fit(local_means, y, batch_size=8, plate="rows", guide=guide, steps=1500)
    draws = result.draws(4000)["mean"]
    assert (draws.mean(0) - 0.8 * y).abs().max() < 0.15
    assert (draws.std(0) / math.sqrt(0.2)).log().abs().max() < 0.25
    assert (torch.corrcoef(draws.T) - torch.eye(22)).abs().max() < 0.1
    tree = result.to_datatree(1000)
    assert torch.equal(torch.tensor(tree["observed_data"]["y"].values), y)
    replicates = torch.tensor(tree["posterior_predictive"]["y"].values)
    noise = replicates - torch.tensor(tree["posterior"]["mean"].values)
    assert noise.std().item() == pytest.approx(0.5, abs=0.02)


def test_amortised_guide():
    def guide(y):
        slope = pyro.param("slope", torch.tensor(0.0))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(y)):
            pyro.sample("mean", dist.Normal(slope * y, scale))

    result = quiet_fit(local_means, torch.randn(50), guide=guide, batch_size=20, steps=800)
    assert result.guide is guide and result.draws(2)["mean"].shape == (2, 50)
    assert pyro.param("slope").item() == pytest.approx(0.8, abs=0.03)
    assert pyro.param("scale").item() == pytest.approx(math.sqrt(0.2), abs=0.03)


def test_network_is_trained_with_the_guide():
    network = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def model(x, y):
        pyro.module("network", network)
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), noise), obs=y)

    x = torch.linspace(-2, 2, 400)[:, None]
    result = quiet_fit(model, x, x[:, 0] ** 2 + 0.2 * torch.randn(400), batch_size=100, steps=1000)
    assert result.draws(1000)["noise"].mean().item() == pytest.approx(0.2, abs=0.03)


def test_loader_resumes_in_the_middle_of_an_epoch():
    states = []
    whole = quiet_fit(
        regression,
        loader(X[:70], Y[:70]),
        steps=50,
        callbacks=lambda r: states.append(r.state_dict()),
    )
    resumed = quiet_fit(regression, loader(X[:70], Y[:70]), steps=50, resume=states[0])
    torch.testing.assert_close(resumed.losses, whole.losses)
    assert whole.predictive(2, X, Y)["y"].shape == (2, 103)
    with pytest.raises(ValueError, match="only batches"):
        whole.predictive(2)


def test_model_that_picks_its_own_rows_is_not_called_reliable():
    def model(x, y):
        weights, rows = prior(x), torch.randperm(len(y))[:25]
        with pyro.plate("rows", len(y), subsample=rows):
            pyro.sample("y", dist.Normal(x[rows] @ weights, 0.5), obs=y[rows])

    with pytest.warns(dg.FitWarning, match="not checked"):
        result = dg.fit(model, X, Y, steps=20)
    assert math.isnan(result.pareto_k)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (regression, (X, Y), {"batch_size": 5, "plate": "row"}, "no plate 'row'"),
        (regression, (X, Y), {"batch_size": 5, "row_args": ["z"]}, "row_args"),
        (subsampled, (X, Y), {"batch_size": 50, "plate": "rows"}, "no subsample_size"),
        (regression, (loader(X, Y),), {"batch_size": 5}, "has its own"),
        (local_means, (loader(Y),), {}, "'mean' has a value for each row"),
        (local_means, (Y,), {"batch_size": 5, "guide": dg.AutoDelta(local_means)}, "its class"),
    ],
)
def test_unclear_batching_is_refused(model, args, options, message):
    with pytest.raises(ValueError, match=message):
        dg.fit(model, *args, **options)
