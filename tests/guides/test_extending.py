"""Users' subclasses, Pyro's reparameterisers, and models with many sites."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import autoguide, reparam
from pyro.nn import PyroParam
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_devguide as dg
from tests.support.guides import close, families, regression, regression_data, train


class StudentGuide(dg.AutoContinuous):
    def _setup_prototype(self, *args, **kwargs):
        super()._setup_prototype(*args, **kwargs)
        self.loc = torch.nn.Parameter(self._init_loc())
        self.width = PyroParam(torch.ones(self.latent_dim), dist.constraints.positive)

    def get_posterior(self, *args, **kwargs):
        return dist.StudentT(torch.tensor(5.0), self.loc, self.width).to_event(1)


class LazyGuide(dg.AutoGuide):
    def forward(self, *args, **kwargs):
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
            self.loc = PyroParam(torch.zeros(2))
        w = pyro.sample("w", dist.Normal(self.loc, 1.0).to_event(1))
        return {"w": w, "noise": pyro.sample("noise", dist.Uniform(0.5, 2.0))}


class ShiftedMessenger(dg.AutoNormalMessenger):
    def get_posterior(self, name, prior):
        if name == "w":
            loc = pyro.param("shift", lambda: torch.zeros(2))
            return dist.Normal(loc, 1.0).to_event(1)
        return super().get_posterior(name, prior)


@pytest.mark.parametrize("subclass", [StudentGuide, LazyGuide, ShiftedMessenger])
def test_subclasses_get_placement_and_quantiles(subclass, device):
    data = regression_data(device, torch.float64)
    guide = subclass(regression)
    assert math.isfinite(train(regression, guide, 1, *data, lr=1e-4))
    places = {(p.device, p.dtype) for _, p in pyro.get_param_store().named_parameters()}
    assert places == {(device, torch.float64)}
    low, high = guide.quantiles([0.1587, 0.8413], *data)["w"]
    close((high - low) / 2, [1.11 if subclass is StudentGuide else 1.0] * 2, atol=0.08)


def funnel():
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", 3):
        pyro.sample("z", dist.Normal(0.0, scale))


@families("normal", "diagonal", "structured", "gaussian")
def test_reparameterised_model(family):
    model = poutine.reparam(funnel, {"z": reparam.LocScaleReparam(0.0)})
    init = dg.init_to_value(values={"scale": torch.tensor(2.0), "z": torch.ones(3)})
    guide = family(model, init_loc_fn=init, init_scale=1e-4)
    close(guide.median()["z_decentered"], [0.5] * 3, atol=1e-3)


@pytest.mark.parametrize(
    "name, strategy",
    [("AutoIAFNormal", reparam.NeuTraReparam), ("AutoStructured", reparam.StructuredReparam)],
)
def test_guide_as_a_reparameteriser_equals_pyros(name, strategy):
    def potential(guide):
        guide()
        pyro.set_rng_seed(1)
        return poutine.trace(strategy(guide).reparam(funnel)).get_trace().log_prob_sum()

    theirs, ours = getattr(autoguide, name)(funnel), getattr(dg, name)(funnel)
    expected = potential(theirs)
    ours.load_state_dict(theirs.state_dict())
    close(potential(ours), expected, atol=1e-4)


def test_lists_mix_our_parts_and_pyros():
    for outer, inner in ((dg, autoguide), (autoguide, dg)):
        pyro.clear_param_store()
        guide = outer.AutoGuideList(funnel)
        guide.append(inner.AutoNormal(poutine.block(funnel, expose=["z"])))
        guide.append(outer.AutoDelta(poutine.block(funnel, expose=["scale"])))
        train(funnel, guide, 1)
        assert guide.median().keys() == {"z", "scale"}


class CountElements(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 1
        return result


@families("delta", "normal", "diagonal")
def test_work_grows_linearly_with_the_sites(family):
    def work(count):
        def model():
            for i in range(count):
                pyro.sample(f"z_{i}", dist.Uniform(0.0, 1.0))

        pyro.clear_param_store()
        with CountElements() as counter:
            dg.Trace_ELBO().loss_and_grads(model, family(model))
        return counter.elements

    assert work(120) < 4.1 * work(30)
