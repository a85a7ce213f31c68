"""A loss or gradient that is not finite names its site and harms nothing."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, autoguide

import pyro_devguide as dg


def point_guide():
    pyro.sample("z", dist.Delta(pyro.param("point", torch.tensor(1.0))))


def observing(y):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("fine", dist.Normal(z, 1.0), obs=torch.tensor(0.0))
        pyro.sample("y", dist.Normal(z, 1.0, validate_args=False), obs=torch.tensor(y))

    return model


def test_nan_loss_names_the_site_and_restores_gradients():
    elbo = dg.SurrogateELBO(2)
    elbo.loss_and_grads(observing(0.0), point_guide)
    message = "loss is nan because of model site 'y'. "
    with pytest.raises(FloatingPointError, match=message):
        elbo.loss_and_grads(observing(math.nan), point_guide)
    assert pyro.param("point").grad == 3
    with pytest.raises(FloatingPointError, match=message):
        elbo.differentiable_loss(observing(math.nan), point_guide)
    with pytest.warns(RuntimeWarning, match=message):
        assert math.isnan(elbo.loss(observing(math.nan), point_guide))


def test_infinite_loss_with_a_sound_gradient_keeps_training():
    def model():
        observing(0.0)()
        pyro.factor("impossible", torch.tensor(-math.inf))

    svi = SVI(model, point_guide, pyro.optim.SGD({"lr": 0.1}), dg.SurrogateELBO())
    with pytest.warns(RuntimeWarning, match="loss is inf because of model site 'impossible'"):
        assert svi.step() == math.inf
    assert pyro.param("point").item() == pytest.approx(0.7)


def test_infinite_cost_downstream_of_a_discrete_site_is_refused():
    def guide():
        z = pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))
        dg.add_cost("endless", z + math.inf)

    with pytest.raises(FloatingPointError, match="cost 'endless'"):
        dg.SurrogateELBO().loss_and_grads(lambda: pyro.sample("z", dist.Bernoulli(0.5)), guide)


@pytest.mark.parametrize("options", [{}, {"num_particles": 2, "vectorize_particles": True}])
@pytest.mark.parametrize("family", ["AutoDelta", "AutoDiagonalNormal", "AutoNormalMessenger"])
def test_nan_gradient_names_both_ends(family, options):
    def model():
        a = pyro.sample("culprit", dist.Normal(-5.0, 0.1))
        b = pyro.sample("bystander", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(a, 1.0), obs=torch.tensor(0.0))
        pyro.sample("y", dist.Normal(torch.where(a > 0, a.sqrt(), a) + b, 1.0), obs=torch.ones(()))

    guide = getattr(autoguide, family)(model)
    guide()
    before = [p.clone() for p in guide.parameters()]
    svi = SVI(model, guide, pyro.optim.Adam({}), dg.SurrogateELBO(**options))
    with pytest.raises(FloatingPointError, match=r"between model site 'y' and site 'culprit'\."):
        svi.step()
    torch.testing.assert_close(list(guide.parameters()), before)
    assert all(p.grad is None for p in guide.parameters())


def test_infinite_gradient_of_a_models_parameter(device):
    def model():
        dg.add_cost("root", pyro.param("w", torch.zeros(2, device=device)).sqrt())

    with pytest.raises(FloatingPointError, match="between cost 'root' and parameter 'w'"):
        dg.SurrogateELBO().loss_and_grads(model, lambda: None)


def test_huge_finite_gradients_are_no_fault():
    def model():
        dg.add_cost("steep", 3e38 * pyro.param("w", torch.zeros(4)))

    assert dg.SurrogateELBO().loss_and_grads(model, lambda: None) == 0


def test_sparse_gradients_accumulate():
    table = torch.nn.Embedding(3, 1, sparse=True)

    def model():
        dg.add_cost("lookup", pyro.module("table", table)(torch.tensor([1])))

    for _ in range(2):
        dg.SurrogateELBO().loss_and_grads(model, lambda: None)
    assert table.weight.grad.to_dense().tolist() == [[0], [2], [0]]


def test_messages_stay_short_with_many_sites():
    def model(y):
        for i in range(200):
            dg.add_cost(f"cost_{i}", math.nan)
        pyro.sample("y", dist.Poisson(1.0), obs=torch.tensor(y))

    with pytest.raises(FloatingPointError, match="cost 'cost_4' and 195 more"):
        dg.SurrogateELBO().loss_and_grads(model, lambda y: None, 1.0)
    with pytest.raises(ValueError, match="at site 'y'") as caught:
        dg.SurrogateELBO().loss_and_grads(model, lambda y: None, -1.0)
    assert len(str(caught.value)) < 500
