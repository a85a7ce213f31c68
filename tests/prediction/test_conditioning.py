"""New units follow the values that are given for them, against closed forms and enumeration."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam

import pyro_devguide as dg
from pyro_devguide.prediction import conditioning
from tests.support.posteriors import close, errors, exact_fit, kalman_smoother, random_walk

pytestmark = pytest.mark.usefixtures("no_compiler", "no_inductor")

MARKED = {"enumerate": "parallel"}
MOVES = torch.tensor([[0.9, 0.1], [0.3, 0.7]])


def measured(reading, y=None, error=0.3):
    with pyro.plate("rows", len(reading)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("reading", dist.Normal(x, error), obs=reading)
        pyro.sample("y", dist.Normal(2 * x, 0.5), obs=y)


@pytest.mark.parametrize("error", [0.3, 0.001])
def test_a_reading_informs_its_row_but_not_its_own_replicate(device, error):
    zeros, new = torch.zeros(2, device=device), torch.tensor([-4.0, 0.0, 1.5])
    result = exact_fit(measured, zeros, zeros, error)
    draws = result.predictive(2000, new.to(device), None, error, sites=["x", "y", "reading"])
    assert {each.device for each in draws.values()} == {device}
    mean, variance = new / (1 + error**2), error**2 / (1 + error**2)
    assert max(errors(draws["x"], mean, variance**0.5)) < 0.08
    assert max(errors(draws["y"], 2 * mean, (4 * variance + 0.25) ** 0.5)) < 0.08
    assert max(errors(draws["reading"], 0.0, (1 + error**2) ** 0.5)) < 0.08


def test_a_reparameterised_site_follows_its_reading():
    model = pyro.poutine.reparam(measured, {"x": LocScaleReparam(0.0)})
    draws = exact_fit(model, torch.zeros(2), torch.zeros(2)).predictive(2000, torch.tensor([1.09]))
    assert max(errors(draws["x"], 1.0, 0.287)) < 0.08


def test_a_missing_value_says_nothing_and_an_impossible_one_is_reported():
    result = exact_fit(measured, torch.zeros(2), torch.zeros(2))
    draws = result.predictive(2000, torch.tensor([torch.nan, 1.09, torch.nan]), sites=["x"])["x"]
    assert max(errors(draws, torch.tensor([0.0, 1, 0]), torch.tensor([1, 0.287, 1]))) < 0.08
    with pytest.warns(dg.FitWarning, match="'x' may not follow the values given for 'reading'"):
        result.predictive(20, torch.tensor([torch.inf, 1.0, 0.0]), sites=["x"])


def test_a_baseline_informs_a_new_subjects_masked_visits():
    def model(subjects, subject, time, y, seen):
        with pyro.plate("subjects", subjects):
            line = pyro.sample("line", dist.Normal(torch.zeros(2), 3.0).to_event(1))[subject]
        with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(line[:, 0] + line[:, 1] * time, 0.2), obs=y)

    time, seen = torch.tensor([1.0, 2, 5]), torch.tensor([True, True, False])
    result = exact_fit(model, 1, torch.zeros(3).long(), time, time, seen)
    subject, y = torch.tensor([0, 2, 1]).repeat_interleave(3), torch.tensor([3.0, 1, 0]).repeat(3)
    draws = result.predictive(2000, 3, subject, time.repeat(3), y, seen.repeat(3))["y"]
    design = torch.stack([torch.ones(3), time], 1)
    covariance = (design[:2].T @ design[:2] / 0.04 + torch.eye(2) / 9).inverse()
    means = [design[2] @ covariance @ design[:2].T @ each[:2] / 0.04 for each in (time, y, y)]
    sd = (design[2] @ covariance @ design[2] + 0.04).sqrt()
    assert max(errors(draws[:, 2::3], torch.stack(means), sd)) < 0.08
    assert draws[:, 3].std() == pytest.approx(18.04**0.5, rel=0.06)


def test_a_positive_site_has_its_conjugate_posterior():
    def model(count):
        with pyro.plate("rows", len(count)):
            pyro.sample("count", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 0.1))), obs=count)

    new = torch.tensor([0.0, 7, 400])
    draws = exact_fit(model, torch.ones(2)).predictive(3000, new, sites=["rate"])["rate"]
    assert max(errors(draws, (2 + new) / 1.1, (2 + new).sqrt() / 1.1)) < 0.08


def test_a_new_series_is_smoothed_and_a_longer_one_goes_on_from_the_fit(monkeypatch):
    result, y = exact_fit(random_walk, torch.zeros(3)), torch.linspace(0, 3, 8)
    draws = torch.stack(list(result.predictive(1500, y, sites=["x"]).values()), 1)
    assert max(errors(draws, *kalman_smoother(y))) < 0.1
    longer = result.predictive(1500, torch.tensor([0.0, 0, 0, 3]), sites=["x_2", "x_3"])
    steps = longer["x_3"] - (0.25 * longer["x_2"] + 0.04 * 3) / 0.29
    assert max(errors(steps, 0.0, (0.04 * 0.25 / 0.29) ** 0.5)) < 0.1
    monkeypatch.setattr(conditioning, "LARGEST_BLOCK", 5)
    with pytest.raises(ValueError, match="tie 8 new entries"):
        result.predictive(2, y, sites=["x"])


def test_new_states_of_a_hidden_markov_model_are_drawn_exactly():
    def model(y):
        state = 0
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(f"state_{t}", dist.Categorical(MOVES[state]), infer=MARKED)
            pyro.sample(f"y_{t}", dist.Normal(state.float(), 0.7), obs=y[t])

    y, paths = (
        torch.tensor([1.2, 0.4, -0.3, 0.9]),
        torch.tensor([*itertools.product([0, 1], repeat=4)]),
    )
    before = torch.cat([torch.zeros(16, 1).long(), paths[:, :-1]], 1)
    weights = (MOVES[before, paths].log() + dist.Normal(paths.float(), 0.7).log_prob(y)).sum(1)
    draws = exact_fit(model, torch.zeros(2)).predictive(3000, y, sites=["state"]).values()
    close([each.double().mean() for each in draws], weights.softmax(0) @ paths.float(), 0.03)


def test_old_rows_keep_their_classes_and_new_ones_are_classified(device):
    def model(y):
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.2), infer=MARKED)
            pyro.sample("y", dist.Normal(3 * z, 1.0), obs=y)

    y = torch.tensor([-2.0, 6.0], device=device)
    result = exact_fit(model, y, coords={"rows": ["a", "b"]})
    new = torch.tensor([-2.0, 1.5, 6.0], device=device)
    draws = result.predictive(3000, new, coords={"rows": ["b", "c", "d"]}, sites=["z"])["z"]
    close(draws.mean(0), [1, 0.2, 1], 0.02)


def test_a_class_and_a_value_are_drawn_together():
    def model(reading):
        with pyro.plate("rows", len(reading)):
            z = pyro.sample("z", dist.Bernoulli(0.1), infer=MARKED)
            extra = pyro.sample("extra", dist.Normal(0.0, 3.0))
            pyro.sample("reading", dist.Normal(z * extra, 1.0), obs=reading)

    new = torch.tensor([0.0, 2.5, 8.0])
    draws = exact_fit(model, torch.zeros(2)).predictive(2000, new, sites=["z", "extra"])
    odds = (dist.Normal(0.0, 10**0.5).log_prob(new) - dist.Normal(0.0, 1.0).log_prob(new)).exp() / 9
    close(draws["z"].mean(0), odds / (1 + odds), 0.03)
    close(draws["extra"].mean(0), odds / (1 + odds) * 0.9 * new, 0.2)


def test_a_censored_time_informs_a_frailty():
    def model(time):
        with pyro.plate("rows", len(time)):
            pyro.factor("survived", -pyro.sample("frailty", dist.Gamma(3.0, 1.0)) * time)

    new = torch.tensor([0.5, 20, 2])
    draws = exact_fit(model, torch.ones(2)).predictive(2000, new, sites=["frailty"])["frailty"]
    assert max(errors(draws, 3 / (1 + new), 3**0.5 / (1 + new))) < 0.1
