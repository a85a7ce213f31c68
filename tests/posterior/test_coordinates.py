"""Non-centred coordinates change the density by their Jacobian alone, and guides hide them."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_median

import pyro_devguide as dg
from pyro_devguide.data.sources import data_of
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.placement.choice import Request
from pyro_devguide.rng import Streams
from tests.support.posteriors import SCHOOLS, errors, quiet_fit, schools, schools_posterior

Y = torch.tensor([0.3, 0.9, 0.6], dtype=torch.float64)
MIXING = torch.tensor([[1.0, 0, 0], [0.5, 1, 0], [-0.3, 0.8, 0.4]], dtype=torch.float64)
PRIORS = {
    "normal": lambda m, s: dist.Normal(m, s).expand([3]).to_event(1),
    "student": lambda m, s: dist.StudentT(4.0, m, s).expand([3]).to_event(1),
    "log-normal": lambda m, s: dist.LogNormal(m, s).expand([3]).to_event(1),
    "half-cauchy": lambda m, s: dist.HalfCauchy(s).expand([3]).to_event(1),
    "exponential": lambda m, s: dist.Exponential(s).expand([3]).to_event(1),
    "gamma": lambda m, s: dist.Gamma(s, m.exp()).expand([3]).to_event(1),
    "beta": lambda m, s: dist.Beta(s, m.exp()).expand([3]).to_event(1),
    "multivariate": lambda m, s: dist.MultivariateNormal(m.expand(3), scale_tril=s * MIXING),
    "angle": lambda m, s: dist.VonMises(m, s).expand([3]).to_event(1),
}


def grouped(y, prior):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", 2):
        effect = pyro.sample("effect", prior(mean, scale))
    bound = pyro.sample("bound", dist.Uniform(effect.min() - 1, effect.max()))
    pyro.sample("y", dist.Normal(effect.sum(0) + bound, 1.0).to_event(1), obs=y)


def chain(y):
    drift, noise = pyro.sample("scales", dist.HalfNormal(1.0).expand([2]).to_event(1))
    level = pyro.sample("first", dist.Normal(0.0, 1.0))
    for t in range(len(y)):
        level = pyro.sample(f"level_{t}", dist.Normal(0.8 * level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=y[t])


def noncentred(model, *args):
    data = data_of(model, (args, {}), Streams(0))
    return TrainingDensity(data, Request(), init_to_median, noncentre=True)


def assert_same_posterior(density, model, *args):
    own, coordinates = dg.LogDensity(model, *args), density.coordinates
    coordinates.precision.exponential_()
    coordinates.anchor.normal_()
    coordinates.power.copy_(-2 * density.unpacker.mask(coordinates.noises))

    def image(point):
        return own.unconstrain(density.unpacker.values_at(point, (args, {})))

    point = 0.5 * torch.randn(density.size, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(image, point)
    assert not torch.allclose(jacobian, torch.eye(len(point)).double())
    torch.testing.assert_close(density(point), own(image(point)) + jacobian.slogdet().logabsdet)


@pytest.mark.parametrize("family", PRIORS)
def test_the_density_changes_by_the_jacobian(family):
    density = noncentred(grouped, Y, PRIORS[family])
    assert_same_posterior(density, grouped, Y, PRIORS[family])


def test_a_loop_whose_precisions_follow_the_noise():
    density = noncentred(chain, Y)
    assert density.coordinates.noises == ["scales"]
    assert_same_posterior(density, chain, Y)


def test_coupled_entries():
    density, root = noncentred(grouped, Y, PRIORS["normal"]), torch.randn(6, 3).double()
    density.couple("effect", root @ root.T)
    assert_same_posterior(density, grouped, Y, PRIORS["normal"])


def test_a_coupled_process():
    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("effect", dist.MultivariateNormal(y, scale_tril=scale * MIXING))

    density = noncentred(model, Y)
    density.couple("effect", MIXING.T @ MIXING)
    assert_same_posterior(density, model, Y)


@pytest.mark.parametrize("scale", [lambda m: 1.0, lambda m: 1 + torch.rand(())])
def test_a_scale_that_follows_no_site_is_left_alone(scale):
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("effect", dist.Normal(mean, scale(mean)))

    assert noncentred(model).coordinates is None


@pytest.fixture(scope="module")
def result():
    return quiet_fit(schools, *SCHOOLS, refine=False)


def test_the_guide_is_near_a_funnel(result):
    mean, sd, evidence = schools_posterior()
    assert evidence - 0.2 < result.elbo < evidence + 0.02
    assert errors(result.draws(20_000)["tau"], mean, sd)[0] < 0.1


def test_the_data_choose_each_entrys_observation(result):
    precision, anchor = result.guide.coordinates.precision, result.guide.coordinates.anchor
    torch.testing.assert_close(precision[2:], SCHOOLS[1] ** -2, rtol=0.02, atol=0)
    torch.testing.assert_close(anchor[2:], SCHOOLS[0], rtol=0, atol=0.5)


def test_the_guide_is_an_ordinary_one(result):
    guide, effects = pickle.loads(pickle.dumps(result.guide)), result.draws(20_000)["effect"]
    assert isinstance(guide, dg.AutoMultivariateNormal)
    elbo = pyro.infer.Trace_ELBO(4000, max_plate_nesting=1, vectorize_particles=True)
    assert elbo.loss(schools, guide, *SCHOOLS) == pytest.approx(-result.elbo, abs=0.05)
    levels = torch.tensor([0.1, 0.5])
    found = guide.quantiles(levels)["effect"]
    torch.testing.assert_close(found, effects.quantile(levels, 0), rtol=0, atol=0.3)
    torch.testing.assert_close(guide.median()["effect"], found[1], rtol=0, atol=1.0)
    draws = pyro.infer.Predictive(schools, guide=guide, num_samples=3)(*SCHOOLS)
    assert draws["effect"].shape == (3, 8)
    assert math.isfinite(dg.SVI(schools, guide, pyro.optim.Adam({}), elbo).step(*SCHOOLS))


def test_a_new_guide_of_its_class_takes_its_state(result):
    twin = type(result.guide)(schools)
    twin.load_state_dict(result.guide.state_dict())
    torch.testing.assert_close(twin.median(*SCHOOLS), result.guide.median())
