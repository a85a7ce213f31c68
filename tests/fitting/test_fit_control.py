"""Guides, estimators, step counts, seeds, callbacks, and going on from a saved state."""

import functools
import io
import math
import random
import signal
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide

import pyro_devguide as dg
from tests.support import simdevice
from tests.support.posteriors import (
    quiet_fit,
    quietly,
    regression,
    regression_data,
    regression_errors,
)

X, Y = regression_data()


def by_hand(x, y):
    loc = pyro.param("loc", x.new_zeros(3))
    scale = pyro.param("scale", x.new_ones(3), constraint=dist.constraints.positive)
    pyro.sample("weights", dist.Normal(loc, scale).to_event(1))


def skewed(y):
    scale = pyro.sample("scale", dist.HalfNormal(pyro.param("width", torch.tensor(2.0)).abs()))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(0.0, scale), obs=y)


@pytest.mark.parametrize(
    "guide",
    [
        dg.AutoNormal,
        functools.partial(dg.AutoLowRankMultivariateNormal, rank=2),
        autoguide.AutoDiagonalNormal,
        dg.AutoLaplaceApproximation,
        pytest.param(dg.AutoNormalMessenger, marks=pytest.mark.slow),
        pytest.param(by_hand, marks=pytest.mark.slow),
    ],
)
def test_any_guide(guide):
    x, y = X.float(), Y.float()
    assert max(regression_errors(quiet_fit(regression, x, y, guide=guide), x, y)) < 0.1


def test_instance_is_trained_in_place_and_stays_ordinary():
    x, y = regression_data(scales=(1e-2, 1e4))
    guide = dg.AutoMultivariateNormal(regression)
    result = dg.fit(regression, x, y, guide=guide)
    assert result.guide is guide and max(regression_errors(result, x, y)) < 0.04
    assert set(pyro.get_param_store()) == {
        f"AutoMultivariateNormal.{name}" for name in ("loc", "scale", "scale_tril")
    }
    assert dg.Trace_ELBO().loss(regression, guide, x, y) == pytest.approx(-result.elbo, abs=0.1)


def test_own_elbo_and_optimizer():
    optimizer = pyro.optim.ClippedAdam({"lr": 0.02})
    elbo = dg.Trace_ELBO(num_particles=4)
    result = quiet_fit(regression, X, Y, elbo=elbo, optimizer=optimizer, steps=400)
    assert max(regression_errors(result, X, Y)) < 0.1
    assert result.guide.loc.ne(quiet_fit(regression, X, Y, steps=0).guide.loc).all()
    assert {each.param_groups[0]["lr"] for each in optimizer.optim_objs.values()} == {0.02}


def test_discrete_site_with_a_guide():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=y)

    result = dg.fit(model, torch.tensor(1.5), guide=_bernoulli_guide)
    assert result.draws(20_000)["z"].mean().item() == pytest.approx(1 / (1 + math.exp(-1)), 0.04)


def _bernoulli_guide(y):
    pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))


@pytest.mark.parametrize("steps", [0, 1, 333])
def test_steps_is_exact(steps):
    result = quiet_fit(regression, X, Y, steps=steps)
    assert result.steps == len(result.losses) == steps


def test_seed_reproduces_a_run_and_spares_the_global_generators():
    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before = generators()
    first, again, other = (quiet_fit(regression, X, Y, steps=20, seed=s) for s in (1, 1, 2))
    draws = [result.draws(5)["weights"] for result in (first, again, first)]
    assert generators() == before
    assert torch.equal(first.losses, again.losses) and not torch.equal(first.losses, other.losses)
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"guide": dg.AutoNormalMessenger},
        pytest.param({"batch_size": 4, "steps": 330}, marks=pytest.mark.slow),
    ],
)
def test_resuming_retraces_the_run(options):
    y, states = torch.linspace(-2, 3, 10), []

    def keep(run):
        torch.save(run.state_dict(), file := io.BytesIO())
        states.append(file.getvalue())
        torch.randn(3)

    options = {"steps": 200, **options}
    whole = quiet_fit(skewed, y, callbacks=keep, **options)
    width = pyro.param("width").item()
    for saved in (states[9], states[13]):  # At a check, and in the middle of a round.
        pyro.clear_param_store()
        state = torch.load(io.BytesIO(saved), weights_only=True)
        resumed = quiet_fit(skewed, y, resume=state, **options)
        torch.testing.assert_close(resumed.losses, whole.losses, rtol=1e-4, atol=0)
        torch.testing.assert_close(
            resumed.draws(5, seed=0), whole.draws(5, seed=0), rtol=1e-3, atol=0
        )
        assert pyro.param("width").item() == pytest.approx(width, rel=1e-4)


@pytest.mark.parametrize("how", ["stop", "interrupt", "signal"])
def test_early_end_returns_the_fit_so_far(how):
    def callback(run):
        assert math.isfinite(run.loss)
        if run.step >= 20:
            if how == "interrupt":
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT) if how == "signal" else run.stop()

    with pytest.warns(dg.FitWarning, match="stopped at step 20"):
        result = dg.fit(regression, X, Y, callbacks=[callback])
    assert result.interrupted and result.steps == 20 and not result.reliable
    assert quietly(result.resume, steps=5).steps == 25
    finished = result.resume()
    assert finished.reliable and torch.equal(finished.losses[:20], result.losses)


def test_save_and_load(tmp_path):
    result, path = dg.fit(regression, X, Y), tmp_path / "fit.pt"
    result.save(path)
    assert torch.load(path, weights_only=True)["version"] == 3
    pyro.clear_param_store()
    loaded = dg.load_fit(path, regression, X, Y)
    assert (loaded.steps, loaded.converged) == (result.steps, True)
    assert loaded.pareto_k == pytest.approx(result.pareto_k)
    torch.testing.assert_close(loaded.draws(5), result.draws(5))

    with pytest.raises(ValueError, match="does not match"):
        dg.load_fit(path, regression, X[:, :2], Y)
    with pytest.raises(ValueError, match="Upgrade"):
        dg.fit(regression, X, Y, resume={**result.state_dict(), "version": 99})
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="damaged"):
        dg.load_fit(path, regression, X, Y)


def test_result_outlives_later_fits_and_a_cleared_store():
    first = dg.fit(regression, X, Y)
    before = first.predictive(5, seed=1)
    dg.fit(regression, X[:, :2], -Y)
    pyro.clear_param_store()
    torch.testing.assert_close(first.predictive(5, seed=1), before)
    assert not list(pyro.get_param_store())


def test_no_host_sync_between_checks(sim):
    totals = {}
    with simdevice.count_syncs() as syncs:

        def count(run):
            totals[run.step] = syncs.total()

        quiet_fit(regression, X.to(sim), Y.to(sim), steps=50, callbacks=count)
    assert totals[45] == totals[20] < totals[50]


def test_one_capture_serves_the_whole_fit():
    runs = []
    quiet_fit(skewed, torch.linspace(-2, 3, 10), steps=400, callbacks=runs.append)
    assert runs[-1].svi.compiled and "Captures: 1." in runs[-1].svi.explain()


def test_progress_bar_is_quiet_off_a_terminal(capsys):
    quiet_fit(regression, X, Y, steps=5)
    assert capsys.readouterr() == ("", "")
    quiet_fit(regression, X, Y, steps=5, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"steps": 5, "max_steps": 5}, "not both"),
        ({"guide": "AutoNormal"}, "guide must be"),
        ({"elbo": dg.Trace_ELBO}, "instance"),
        ({"optimizer": torch.optim.Adam}, "pyro.optim"),
        ({"elbo": dg.Trace_ELBO(), "particles": 2}, "num_particles"),
        ({"resume": {}}, "not a saved fit"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dg.fit(regression, X, Y, **options)


def test_a_callback_that_anneals_a_python_number_gets_the_last_models_posterior():
    settings = types.SimpleNamespace(noise=8.0)

    def model(y):
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), settings.noise), obs=y
        )

    def anneal(run):
        settings.noise = max(1.0, settings.noise / 4)

    result = dg.fit(model, torch.tensor(3.0), callbacks=anneal)
    draws = result.draws(4000)["z"]
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((1.5, 0.5**0.5), abs=0.05)

    def meddle(run):
        settings.noise += run.chains is not None

    with pytest.raises(ValueError, match=r"changed settings.noise.*while chains were sampling"):
        dg.fit(model, torch.tensor(3.0), callbacks=meddle, refine=True)
