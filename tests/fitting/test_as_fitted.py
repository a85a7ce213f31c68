"""A result stays that of its fit when the model's values or its data change afterwards."""

import copy
import pickle
import types

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from pyro_devguide.capture.guards import memento
from tests.support.paths import Y, normal_mean
from tests.support.posteriors import quiet_fit

pytestmark = [
    pytest.mark.usefixtures("no_compiler"),
    pytest.mark.filterwarnings("ignore::pyro_devguide.FitWarning"),
]

SCALE = 0.3


def effects(y, scale=lambda: SCALE):
    """Its guide is non-centred, and so runs the model to draw."""
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.01))
    with pyro.plate("groups", len(y)):
        effect = pyro.sample("effect", dist.Normal(0.0, float(scale()) * spread))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y)


def all_of(result):
    drawn = result.draws(5, seed=0), result.predictive(5, seed=0), result.log_likelihood(5, seed=0)
    return [*drawn, result.loo(50).pointwise]


def test_a_change_of_any_kind_is_undone_for_a_call_and_then_stands():
    class Settings:
        scale = 1.0

    number, table, y = 1.0, {"scale": 1.0}, Y.clone()
    holder, items, array = types.SimpleNamespace(scale=1.0), [1.0], np.ones(1)
    frame, tensor = pd.DataFrame({"scale": [1.0]}), torch.ones(())

    def scale():
        product = number * table["scale"] * holder.scale * Settings.scale * items[0] * array[0]
        return product * frame["scale"][0] * tensor

    result = dg.fit(effects, y, scale, steps=0)
    expected = all_of(result)
    number = table["scale"] = holder.scale = Settings.scale = items[0] = array[0] = 2.0
    frame.loc[0, "scale"] = 2.0
    tensor.mul_(2)
    y.numpy()[0] += 5
    torch.testing.assert_close(all_of(result), expected)
    assert scale() == 2**8 and y[0] == Y[0] + 5
    with pytest.raises(ValueError, match=r"changed after the fit.*resume=result"):
        result.resume()


def test_a_copy_keeps_the_fits_values_too(monkeypatch):
    result = dg.fit(effects, y := Y.clone(), steps=0)
    expected = all_of(result)
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    y += 1
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        torch.testing.assert_close(all_of(twin), expected)


def test_derived_sites_follow_one_change_while_another_is_undone():
    noise, price = 1.0, 1.0

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.deterministic("revenue", price * mean)
        pyro.sample("y", dist.Normal(mean, noise), obs=y)

    result = dg.fit(model, Y, steps=0)
    expected = result.log_likelihood(3, seed=0)
    noise, price = 5.0, 10.0
    draws = result.draws(3)
    torch.testing.assert_close(draws["revenue"], 10 * draws["mean"])
    torch.testing.assert_close(result.log_likelihood(3, seed=0), expected)


def test_a_change_that_cannot_be_undone_is_named_and_leaves_the_draws(monkeypatch):
    monkeypatch.setattr(memento, "_MOST_COPIED", 0)
    result = dg.fit(normal_mean, y := Y.clone(), steps=0)
    expected = result.draws(3, seed=0)
    y += 1
    torch.testing.assert_close(result.draws(3, seed=0), expected)
    with pytest.raises(ValueError, match=r"'argument y' changed after the fit.*density of 'y'"):
        result.loo()


def test_a_network_stays_in_the_mode_that_it_is_put_in():
    dropout = torch.nn.Dropout(0.5)

    def model(y):
        normal_mean(y)
        pyro.factor("noisy", pyro.deterministic("kept", dropout(torch.ones(20))).sum())

    result = dg.fit(model, Y, steps=0)
    dropout.eval()
    assert (result.draws(3)["kept"] == 1).all()


def test_other_data_are_refitted_or_refused_and_never_get_the_old_chains():
    first = dg.fit(normal_mean, Y, refine=True)
    second = dg.fit(normal_mean, Y + 4, resume=first)
    assert second.reliable and second.steps > first.steps
    assert second.draws(4000)["z"].mean().item() == pytest.approx(7 / 4 + 3, abs=0.05)
    with pytest.raises(ValueError, match="density of 'y' has changed"):
        dg.load_fit(first.state_dict(), normal_mean, Y + 0.1)
    assert dg.load_fit(first.state_dict(), normal_mean, Y.flip(0).double()).method == "mcmc"

    older = {key: part for key, part in first.state_dict().items() if key != "fingerprint"}
    with pytest.raises(ValueError, match="chains are not for this model and data"):
        dg.fit(normal_mean, Y + 4, resume=older | {"version": 2})


def test_a_model_with_noise_and_parameters_of_its_own_is_recognised():
    def model(y):
        normal_mean(y + 0.1 * torch.randn(()) - pyro.param("shift", torch.tensor(0.0)))

    result = quiet_fit(model, Y, max_steps=200)
    assert dg.load_fit(result.state_dict(), model, Y).steps == result.steps
