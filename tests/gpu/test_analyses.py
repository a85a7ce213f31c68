"""Promotion, the search for modes, chains, new units and refits on a device, seldom waiting."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from pyro_devguide.mcmc.target import Target
from tests.support import simdevice
from tests.support.launches import counting
from tests.support.posteriors import errors, local_means, quiet_fit, regression, regression_data

pytestmark = pytest.mark.usefixtures("no_inductor")
EVENTS = torch.tensor([40.0, 0.0])


def rare(events):
    chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(events)):
        pyro.sample("events", dist.Binomial(5e8, chance), obs=events)


def wave(time, y):
    frequency = pyro.sample("frequency", dist.Uniform(0.0, 9.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal((frequency * time).sin(), 3.0), obs=y)


def measured(reading, y=None):
    slope = pyro.sample("slope", dist.Normal(2.0, 0.001))
    with pyro.plate("rows", len(reading)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("reading", dist.Normal(x, 1.0), obs=reading)
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def test_a_fit_goes_on_in_float64(gpu):
    events = EVENTS.to(gpu)
    with counting(gpu) as counts:
        result = quiet_fit(rare, events, refine=False)
    assert result.density_dtype is torch.float64 and counts["syncs"] < 1500, counts
    assert max(errors(result.draws(4000)["chance"], 41e-9, 41**0.5 * 1e-9)) < 0.15


def test_thousands_of_starts_are_screened_with_few_waits(gpu):
    time = torch.linspace(0, 20, 401).to(gpu)
    with counting(gpu) as counts:
        result = quiet_fit(wave, time, 3 * (7.3 * time).sin(), refine=False)
    assert result.draws(100)["frequency"].mean().item() == pytest.approx(7.3, abs=0.01)
    assert counts["syncs"] < 2000, counts


def test_chains_wait_once_for_many_transitions(gpu):
    x, y = (each.to(gpu) for each in regression_data(20, (1.0,), dtype=torch.float32))
    waits = []
    for draws in (50, 250):
        mcmc = dg.MCMC(dg.NUTS(regression), draws, 60, num_chains=2, disable_progbar=True)
        with counting(gpu) as counts:
            mcmc.run(x, y)
        waits.append(counts["syncs"])
        assert mcmc.get_samples()["weights"].device == gpu
    assert waits[1] - waits[0] < 200 / 2, waits


def test_new_units_are_conditioned_with_no_wait_for_each(gpu):
    reading = torch.linspace(-1, 1, 6).to(gpu)
    result, waits = quiet_fit(measured, reading, 2 * reading, refine=False), []
    for rows in (3, 30):
        with counting(gpu) as counts:
            new = result.predictive(2000, torch.full((rows,), 2.0, device=gpu))["y"]
        waits.append(counts["syncs"])
        assert new.device == gpu and max(errors(new, 2.0, 3**0.5)) < 0.15
    assert waits[1] < 1.5 * waits[0], waits


def test_refits_stay_on_the_device(gpu):
    y = torch.linspace(-2, 2, 6).to(gpu)
    result = quiet_fit(local_means, y, refine=False)
    with counting(gpu) as counts:
        folds = result.kfold(2)
    expected = dist.Normal(0.0, 1.25**0.5).log_prob(y.cpu())
    torch.testing.assert_close(folds.pointwise.cpu().float(), expected, atol=0.25, rtol=0)
    assert counts["syncs"] < 2000, counts


@pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning")
def test_a_device_without_float64_does_all_the_same(sim):
    x, y = (each.to(sim) for each in regression_data(20, (1.0,), dtype=torch.float32))
    with simdevice.without_float64():
        with pytest.raises(TypeError):
            x.to("cpu", torch.float64)
        result = quiet_fit(regression, x, y, refine=True, draws=400)
        assert result.summary() is not None and result.loo().elpd < 0 and result.kfold(2).elpd < 0
        assert result.predictive(30, x, y)["y"].device == sim
        result.to_datatree(40)
        dg.load_fit(result.state_dict(), regression, x, y)
        reading = quiet_fit(measured, y, y, refine=False)
        assert reading.predictive(30, y[:3] + 1)["y"].device == sim
        mcmc = dg.MCMC(dg.NUTS(regression), 30, 60, num_chains=2, disable_progbar=True)
        mcmc.run(x, y)
        assert mcmc.diagnostics()["weights"]["r_hat"].shape == (2,)
        svi = dg.SVI(
            lambda weight: pyro.factor("cost", weight * pyro.param("p", y.clone()).sum()),
            lambda weight: None,
            pyro.optim.DCTAdam({"lr": 0.0}),
            dg.Trace_ELBO(),
            compile=True,
        )
        losses = [svi.step(weight / 2) for weight in range(5)]
    assert losses[-1] == pytest.approx(-2 * y.sum().item()) and "Captures: 2" in svi.explain()


def test_without_float64_a_model_that_needs_it_is_flagged(sim):
    with simdevice.without_float64(), pytest.warns(dg.FitWarning, match="ounding"):
        dg.fit(rare, EVENTS.to(sim), refine=False, steps=100)


def test_tf32_is_named_as_what_keeps_chains_from_running(gpu, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    x, y = (each.to(gpu) for each in regression_data(dtype=torch.float32))
    assert "TF32" in Target(dg.LogDensity(regression, x, y)._current()).obstacle()


@pytest.mark.slow
def test_chains_take_an_operator_that_vmap_refuses(no_compiler):
    def model(points):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        counts = torch.histogramdd(points + z.detach(), [torch.tensor([-99.0, 99.0])] * 2)[0]
        pyro.sample("y", dist.Normal(z, 1.0), obs=counts.sum())

    result = quiet_fit(model, torch.zeros(2, 2), refine=True, draws=400, steps=50)
    assert max(errors(result.draws(400)["z"], 1.0, 0.5**0.5)) < 0.25
