"""On the same draws, a reparameterised guide gets the loss and gradient that Pyro gives it."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer import autoguide

import pyro_devguide as dg
from tests.support.elbo import assert_same, step

Y = torch.tensor([0.5, -1.0, 2.0, 1.5, 0.0, 3.0])
SEEN = torch.tensor([True, False, True, True, False, True])


def model(batch=None):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with poutine.scale(scale=0.5):
        w = pyro.sample("w", dist.Normal(pyro.param("m", torch.zeros(2)), 1.0).to_event(1))
    pyro.factor("penalty", -w.square().sum(-1))
    with pyro.plate("rows", 6, subsample_size=batch) as rows:
        z = pyro.sample("z", dist.Normal(w.sum(-1), 1.0))
        pyro.deterministic("twice", 2 * z, event_dim=0)
        with poutine.mask(mask=SEEN[rows]):
            pyro.sample("y", dist.Normal(z, scale), obs=Y[rows])


def guide(batch=None):
    loc = pyro.param("loc", torch.linspace(-1, 1, 9))
    helper = pyro.sample("helper", dist.Normal(loc[8], 0.3), infer={"is_auxiliary": True})
    pyro.factor("jacobian", 0.1 * helper, has_rsample=True)
    pyro.sample("scale", dist.LogNormal(helper, 0.2))
    with poutine.scale(scale=0.5):
        pyro.sample("w", dist.Normal(loc[6:8], 0.5).to_event(1))
    with pyro.plate("rows", 6, subsample_size=batch) as rows:
        pyro.sample("z", dist.Normal(loc[rows], loc[0].exp()))


PARTICLES = [
    {},
    {"num_particles": 3},
    {"num_particles": 3, "vectorize_particles": True},
    {"num_particles": 1, "vectorize_particles": True},
    {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 2},
]


@pytest.mark.parametrize("options", PARTICLES)
@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("name", ["Trace_ELBO", "TraceGraph_ELBO", "TraceMeanField_ELBO"])
def test_hand_written_guide(name, batch, options):
    expected = step(getattr(infer, name)(**options), model, guide, batch)
    for method in ("loss_and_grads", "differentiable_loss"):
        assert_same(step(getattr(dg, name)(**options), model, guide, batch, by=method), expected)
    loss, _ = step(getattr(dg, name)(**options), model, guide, batch, by="loss")
    assert loss == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("options", [{}, PARTICLES[-1]])
@pytest.mark.parametrize(
    "family", ["AutoDelta", "AutoNormal", "AutoMultivariateNormal", "AutoNormalMessenger"]
)
def test_pyros_autoguides(family, options):
    auto = getattr(autoguide, family)(model)
    auto()
    expected = step(infer.Trace_ELBO(**options), model, auto)
    assert_same(step(dg.SurrogateELBO(**options), model, auto), expected)


def test_rejection_sampler_keeps_both_parts_of_its_gradient():
    from pyro.distributions.testing.rejection_gamma import RejectionStandardGamma

    def prior():
        pyro.sample("z", dist.Gamma(torch.tensor(2.0), 1.0))

    def posterior():
        pyro.sample("z", RejectionStandardGamma(pyro.param("shape", torch.tensor(3.0))))

    expected = step(infer.Trace_ELBO(), prior, posterior)
    assert_same(step(dg.SurrogateELBO(), prior, posterior), expected)


def test_enumeration_is_pyros():
    def mixture():
        loc = pyro.param("loc", torch.tensor([-1.0, 1.0]))
        with pyro.plate("rows", 6):
            k = pyro.sample("k", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(loc[k], 1.0), obs=Y)
        return k

    def flat():
        pyro.sample("k", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})

    elbo, empty = dg.TraceEnum_ELBO(), lambda: None
    assert elbo.loss(flat, empty) == pytest.approx(0, abs=1e-6)
    expected = step(infer.TraceEnum_ELBO(max_plate_nesting=1), mixture, empty)
    assert_same(step(elbo, mixture, empty), expected)
    assert_same(step(elbo, mixture, empty, by="differentiable_loss"), expected)
    assert elbo.sample_posterior(mixture, empty).shape == (6,)
    assert_same(step(pickle.loads(pickle.dumps(elbo)), mixture, empty), expected)


def normal(name="z", shape=(), event_dim=0, **infer):
    fn = dist.Normal(torch.zeros(shape), 1.0).to_event(event_dim)
    return lambda: pyro.sample(name, fn, infer=infer)


@pytest.mark.parametrize(
    "prior, posterior, kind, message",
    [
        (normal(shape=2), normal(shape=2), ValueError, "invalid log_prob shape"),
        (normal(shape=2, event_dim=1), normal(), ValueError, "event_dims disagree at site 'z'"),
        (normal(), lambda: None, UserWarning, "in model but not guide"),
        (lambda: None, normal(), UserWarning, "in guide but not model"),
        (normal(), normal(enumerate="parallel"), UserWarning, "use TraceEnum_ELBO"),
        (
            lambda: pyro.sample("y", dist.Poisson(1.0), obs=torch.tensor(-1.0)),
            lambda: None,
            ValueError,
            "log_prob at site 'y'",
        ),
    ],
)
def test_pyros_checks_stay(prior, posterior, kind, message):
    with pytest.raises(kind, match=message):
        dg.SurrogateELBO(max_plate_nesting=1).loss(prior, posterior)


def test_guessed_nesting_follows_the_model_and_its_arguments():
    def nested(depth):
        with pyro.plate_stack("p", [2] * depth):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    def flat():
        nested(0)

    elbo = dg.Trace_ELBO(num_particles=3, vectorize_particles=True)
    assert elbo.loss(flat, flat) == 0
    assert [elbo.loss(nested, nested, depth) for depth in (1, 2, 0)] == [0, 0, 0]
    assert pickle.loads(pickle.dumps(elbo)).loss(flat, flat) == 0


@pytest.mark.parametrize("name", ["Trace_ELBO", "TraceGraph_ELBO", "TraceMeanField_ELBO"])
def test_is_a_module_loss(name):
    def conjugate():
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=Y[2])

    with pyro.settings.context(module_local_params=True):
        auto = autoguide.AutoDelta(conjugate)
        module = getattr(dg, name)()(conjugate, auto)
        module()
        optimizer = torch.optim.SGD(module.parameters(), lr=0.25)
        for _ in range(20):
            optimizer.zero_grad()
            module().backward()
            optimizer.step()
        assert auto.median()["z"].item() == pytest.approx(1, abs=1e-4)
        assert copy.deepcopy(module.elbo).num_particles == 1


def test_gradients_add_up_over_calls():
    _, once = step(dg.SurrogateELBO(), model, guide)
    pyro.set_rng_seed(0)
    dg.SurrogateELBO().loss_and_grads(model, guide)
    torch.testing.assert_close(pyro.param("loc").unconstrained().grad, 2 * once["loc"])


def test_many_sequential_particles():
    expected = step(infer.Trace_ELBO(40), model, guide)
    assert_same(step(dg.Trace_ELBO(40), model, guide), expected)
    assert step(dg.Trace_ELBO(40), model, guide, by="loss")[0] == pytest.approx(expected[0], 1e-5)


def test_tracegraph_particles_may_share_a_graph():
    leaf = torch.tensor(0.0, requires_grad=True)
    shared = leaf.exp()
    dg.TraceGraph_ELBO(2).loss_and_grads(lambda: pyro.factor("f", -3 * shared), lambda: None)
    assert leaf.grad == 3
