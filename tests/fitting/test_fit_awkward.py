"""Models with awkward supports, modes or gradients: ``fit`` is right, or names the site."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from tests.support.posteriors import SCHOOLS, errors, grid_moments, quiet_fit, schools


def mixture(parts, share=0.1):
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor([1 - share, share])), parts)


@pytest.mark.parametrize(
    "parts",
    [
        dist.Normal(torch.zeros(2), torch.tensor([1.0, 3.0])),
        dist.Gamma(torch.tensor([2.0, 9.0]), 1.0),
        dist.Uniform(torch.zeros(2), torch.tensor([2.0, 5.0]), validate_args=False),
    ],
)
def test_a_mixture_as_a_prior(parts):
    prior = dist.MixtureSameFamily(mixture(parts).mixture_distribution, parts, validate_args=False)
    density = dg.LogDensity(lambda: pyro.sample("x", prior))
    grid = torch.arange(-20.0, 20.0, 0.005)[:, None]
    assert 0.005 * density(grid).exp().sum() == pytest.approx(1, abs=0.005)


def test_a_flat_prior_has_a_start():
    flat = dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,))
    assert (dg.AutoNormal(lambda: pyro.sample("cuts", flat)).median()["cuts"].diff() > 0).all()


def heading(y, concentration):
    angle = pyro.sample("angle", dist.VonMises(0.0, 0.1))
    pyro.sample("y", dist.VonMises(angle, concentration), obs=y)


@pytest.mark.parametrize("concentration", [pytest.param(0.5, marks=pytest.mark.slow), 50.0])
def test_an_angle_whose_posterior_straddles_pi(concentration):
    result = dg.fit(heading, torch.tensor(math.pi), concentration)
    draws, exact = result.draws(4000)["angle"], dist.VonMises(math.pi, concentration - 0.1)
    assert draws.abs().max() <= math.pi and (draws > 0).double().mean() == pytest.approx(0.5, 0.1)
    assert 1 + draws.cos().mean() == pytest.approx(float(exact.variance), rel=0.1)


def test_another_guide_is_told_that_an_angle_repeats():
    with pytest.warns(dg.FitWarning, match="angle 'angle' over more than one turn"):
        dg.fit(heading, torch.tensor(1.0), 0.5, guide=dg.AutoNormal, steps=100)


def test_data_that_nearly_all_the_prior_makes_impossible():
    def model(y):
        top = pyro.sample("top", dist.LogNormal(0.0, 1.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Uniform(0.0, top), obs=y)

    result = dg.fit(model, torch.tensor([120.0, 500.0, 330.0, 410.0]))
    top = torch.arange(500.5, 10_000)
    exact = grid_moments(dist.LogNormal(0.0, 1.5).log_prob(top) - 4 * top.log(), top)
    assert max(errors(result.draws(4000)["top"], *exact)) < 0.15


def test_a_cut_gradient_is_named():
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        decay = pyro.sample("decay", dist.LogNormal(0.0, 1.0))
        path = level + (-decay.detach() * torch.arange(len(y))).exp()
        pyro.sample("y", dist.Normal(path, 0.1).to_event(1), obs=y)

    with pytest.warns(dg.FitWarning, match="gradient of 'decay' is cut"):
        assert dg.fit(model, (-0.2 * torch.arange(6)).exp()).method == "variational"


@pytest.mark.parametrize(
    ("share", "wide", "message"),
    [
        (0.1, 30.0, "misses part of the posterior, most of all in 'x'"),
        (0.5, 200.0, "misses part of the posterior, most of all in 'x'"),
        (0.02, 30.0, "a mean or sd of 'x' is off"),
    ],
)
def test_a_missed_wide_component_is_seen(share, wide, message):
    def model():
        pyro.sample("x", mixture(dist.Normal(torch.zeros(2), torch.tensor([1.0, wide])), share))

    with pytest.warns(dg.FitWarning, match=message):
        assert not dg.fit(model, refine=False).reliable


def test_modes_that_swap_labels_are_named_as_that():
    def model(y):
        means = pyro.sample("means", dist.Normal(5.0, 5.0).expand([2]).to_event(1))
        either = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(means, 1.0))
        pyro.sample("y", either.expand(y.shape).to_event(1), obs=y)

    with pytest.warns(dg.FitWarning, match="only swap the labels or signs of 'means'"):
        dg.fit(model, torch.randn(20, 2).add(torch.tensor([2.0, 9.0])).flatten(), refine=False)


@pytest.mark.slow
def test_a_flow_trains_until_it_stops_gaining():
    result = quiet_fit(schools, *SCHOOLS, guide=dg.AutoIAFNormal)
    svi = dg.SVI(schools, result.guide, pyro.optim.Adam({"lr": 0.003}), dg.Trace_ELBO(8))
    losses = torch.tensor([svi.step(*SCHOOLS) for _ in range(4000)])
    assert result.converged and losses[2000:].mean() > -result.elbo - 0.1


def unplated(y):
    means = pyro.sample("means", dist.Normal(torch.zeros(2), 1.0))
    pyro.sample("y", dist.Normal(means, 1.0), obs=y)


@pytest.mark.usefixtures("no_compiler")
def test_plates_are_optional_but_a_value_that_would_count_twice_is_refused():
    y = torch.tensor([[1.0, -2.0], [2.0, -4.0], [3.0, -6.0]])
    assert dg.fit(unplated, y).guide.median()["means"].tolist() == pytest.approx(
        [1.5, -3], abs=0.02
    )
    assert dg.LogDensity(unplated, y).value_and_grad(torch.zeros(2))[1].tolist() == [6, -12]
    with pytest.raises(ValueError, match='site "y", invalid log_prob shape'):
        dg.fit(unplated, y[:, :1])


def test_a_model_whose_sites_are_all_enumerated():
    def model(test):
        prior = dist.Categorical(torch.tensor([0.5, 0.3, 0.2]))
        kind = pyro.sample("kind", prior, infer={"enumerate": "parallel"})
        pyro.sample("test", dist.Bernoulli(torch.tensor([0.1, 0.5, 0.8])[kind]), obs=test)

    state = dg.fit(model, torch.tensor(1.0)).state_dict()
    result = dg.load_fit(state, model, torch.tensor(1.0))
    shares = result.draws(4000)["kind"].bincount() / 4000
    assert shares.tolist() == pytest.approx([5 / 36, 15 / 36, 16 / 36], abs=0.03)
    assert result.elbo == pytest.approx(torch.tensor(0.36).log().item())


def test_the_density_of_a_hidden_markov_model_is_captured_with_pyros_gradient():
    def log_likelihood(logits, y):
        emissions = dist.Normal(torch.tensor([0.0, 3.0]), 1.0)
        return dist.DiscreteHMM(torch.zeros(2), logits.diag(), emissions).log_prob(y)

    def model(y):
        logits = pyro.sample("logits", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.factor("y", log_likelihood(logits, y))

    y, point = 2 * torch.randn(9), torch.tensor([0.5, 2.0], requires_grad=True)
    (slope,) = torch.autograd.grad(log_likelihood(point, y) - point.square().sum() / 2, point)
    torch.testing.assert_close(dg.LogDensity(model, y).value_and_grad(point)[1], slope)
