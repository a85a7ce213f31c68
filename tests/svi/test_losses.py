"""Pyro's other losses, and subclasses of ours, are captured and give what they give eagerly."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer
from pyro.infer.reparam import DiscreteCosineReparam

import pyro_devguide as dg
from tests.support.paths import Y, adam, normal_mean, point_guide

pytestmark = pytest.mark.usefixtures("no_compiler")
PARTICLES = {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 1}


def normal_guide(y):
    scale = pyro.param("scale", torch.tensor(0.5), dist.constraints.positive)
    pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


def run(engine, make_loss, model=normal_mean, guide=normal_guide, **options):
    """One site with few elements: a graph then draws from a seed what eager code draws."""
    pyro.clear_param_store()
    svi, losses = engine.SVI(model, guide, adam(), **make_loss(), **options), []
    for step in range(12):
        pyro.set_rng_seed(step)
        losses.append(svi.step(Y))
    store = {name: value.detach() for name, value in pyro.get_param_store().items()}
    return (torch.tensor(losses), store), svi


def halved(model, guide, y):
    loss = infer.Trace_ELBO().differentiable_loss(model, guide, y)
    (loss / 2).backward()
    return loss.item()


LOSSES = {
    "Renyi": lambda: {"loss": infer.RenyiELBO(alpha=0.5, **PARTICLES)},
    "Renyi, in turn": lambda: {"loss": infer.RenyiELBO(num_particles=3)},
    "wake-sleep": lambda: {"loss": infer.ReweightedWakeSleep(**PARTICLES)},
    "tail-adaptive": lambda: {"loss": infer.TraceTailAdaptive_ELBO(**PARTICLES)},
    "mean field": lambda: {"loss": infer.TraceMeanField_ELBO()},
    "graph": lambda: {"loss": infer.TraceGraph_ELBO()},
    "TMC": lambda: {"loss": infer.TraceTMC_ELBO(1, 1, strict_enumeration_warning=False)},
    "differentiable": lambda: {"loss": infer.Trace_ELBO().differentiable_loss},
    "own function": lambda: {"loss": infer.Trace_ELBO().loss, "loss_and_grads": halved},
}


@pytest.mark.parametrize("name", LOSSES)
def test_pyros_losses_are_captured(name):
    expected, _ = run(infer, LOSSES[name])
    found, svi = run(dg, LOSSES[name], compile=True)
    assert "Captures: 1." in svi.explain()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_loss_that_edits_gradients_runs_eagerly():
    def clipped(model, guide, y):
        loss = halved(model, guide, y)
        pyro.param("loc").unconstrained().grad.clamp_(-0.1, 0.1)
        return loss

    def make_loss():
        return {"loss": infer.Trace_ELBO().loss, "loss_and_grads": clipped}

    with pytest.warns(dg.CaptureWarning, match="backward"):
        found, _ = run(dg, make_loss, compile=True)
    torch.testing.assert_close(found, run(infer, make_loss)[0])


def penalised(base):
    class Penalised(base):
        def _differentiable_loss_particle(self, model_trace, guide_trace):
            loss, surrogate = super()._differentiable_loss_particle(model_trace, guide_trace)
            penalty = 10 * (pyro.param("loc") - 5) ** 2
            return loss + penalty.item(), surrogate + penalty

    return Penalised


def tempered(base):
    class Tempered(base):
        def _get_trace(self, model, guide, args, kwargs):
            return super()._get_trace(pyro.poutine.scale(model, 0.25), guide, args, kwargs)

    return Tempered


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("subclass", "name"),
    [
        *((penalised, name) for name in ("Trace_ELBO", "TraceMeanField_ELBO")),
        *((tempered, name) for name in ("Trace_ELBO", "TraceGraph_ELBO", "TraceMeanField_ELBO")),
    ],
)
def test_an_overridden_hook_is_obeyed(subclass, name, compile):
    theirs, ours = subclass(getattr(infer, name))(), subclass(getattr(dg, name))()
    expected, _ = run(infer, lambda: {"loss": theirs})
    found, svi = run(dg, lambda: {"loss": ours}, compile=compile)
    assert svi.compiled == compile
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    values = []
    for loss in (theirs.loss, ours.loss, theirs.loss_and_grads, ours.differentiable_loss):
        pyro.set_rng_seed(0)
        values.append(torch.as_tensor(loss(normal_mean, normal_guide, Y)).item())
    assert values[1::2] == pytest.approx(values[::2], rel=1e-5)


def test_a_hook_and_an_option_that_pyro_lacks_are_refused():
    elbo = penalised(dg.Trace_ELBO)(sticking_the_landing=True)
    with pytest.raises(ValueError, match=r"_differentiable_loss_particle.*sticking_the_landing"):
        elbo.loss(normal_mean, normal_guide, Y)


@pytest.mark.parametrize("name", [name for name in dg.__all__ if "Trace" in name])
def test_our_elbos_pass_for_pyros(name):
    assert isinstance(getattr(dg, name)(), getattr(infer, name))


def test_enumeration_with_nothing_to_learn():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(2 * z - 1, 1.0), obs=torch.tensor(0.0))

    svi = dg.SVI(model, lambda: None, adam(), dg.TraceEnum_ELBO(), compile=True)
    assert svi.step() == pytest.approx((1 + math.log(2 * math.pi)) / 2) and svi.compiled


def test_a_loss_that_cancels_to_zero_at_its_optimum():
    def coins(p):
        for i in range(4):
            pyro.sample(f"x{i}", dist.Bernoulli(p))

    half = torch.tensor(0.5).double()
    guide = infer.config_enumerate(lambda: coins(pyro.param("p", half.clone())))
    svi = dg.SVI(lambda: coins(half), guide, adam(), dg.TraceEnum_ELBO(), compile=True)
    assert svi.step() == pytest.approx(0, abs=1e-12) and svi.compiled


def test_a_fourier_reparameteriser():
    @pyro.poutine.reparam(config={"walk": DiscreteCosineReparam()})
    def model(y):
        walk = pyro.sample("walk", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(walk.cumsum(-1), 1.0).to_event(1), obs=y)

    def guide(y):
        pyro.sample("walk_dct", dist.Delta(2 * pyro.param("point", torch.zeros(3)), event_dim=1))

    found, svi = run(dg, lambda: {"loss": dg.Trace_ELBO()}, model, guide, compile=True)
    expected, _ = run(infer, lambda: {"loss": infer.Trace_ELBO()}, model, guide)
    assert svi.compiled
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def warmed_up(elbo, guide=point_guide):
    for _ in range(35):
        elbo.differentiable_loss(normal_mean, guide, Y).backward()
    return elbo


@pytest.mark.parametrize("make", [dg.SurrogateELBO, dg.Trace_ELBO, dg.TraceMeanField_ELBO])
def test_a_plain_elbo_under_a_torch_optimiser(make):
    elbo, point = make(), pyro.param("point", torch.tensor(0.0)).unconstrained()
    optimizer = torch.optim.SGD([point], lr=0.02)
    for _ in range(50):
        optimizer.zero_grad()
        elbo.differentiable_loss(normal_mean, point_guide, Y).backward()
        optimizer.step()
    assert "captured" in elbo.explain()
    assert point.item() == pytest.approx(7 / 4 * (1 - 0.92**50), rel=1e-5)


def test_a_captured_loss_can_be_differentiated_twice():
    elbo = warmed_up(dg.Trace_ELBO(), normal_guide)
    loss, loc = elbo.differentiable_loss(normal_mean, normal_guide, Y), pyro.param("loc")
    (once,) = torch.autograd.grad(loss, loc, retain_graph=True)
    assert "captured" in elbo.explain()
    (slope,) = torch.autograd.grad(loss, loc, create_graph=True)
    assert slope.item() == pytest.approx(once.item(), rel=1e-5)
    assert torch.autograd.grad(slope, loc)[0].item() == pytest.approx(4)
    assert "differentiated twice" in elbo.explain()


def test_calls_with_one_seed_keep_giving_one_loss():
    elbo, losses = dg.Trace_ELBO(), set()
    for _ in range(40):
        pyro.set_rng_seed(3)
        losses.add(elbo.differentiable_loss(normal_mean, normal_guide, Y).item())
    assert len(losses) == 1 and "same seed" in elbo.explain()


def test_handlers_and_transforms_see_a_plain_elbo_run():
    elbo = warmed_up(dg.Trace_ELBO())
    with pyro.poutine.trace(param_only=True) as used:
        elbo.differentiable_loss(normal_mean, point_guide, Y)
    assert list(used.trace.nodes) == ["point"]
    slope = torch.func.grad(lambda y: elbo.differentiable_loss(normal_mean, point_guide, y))(Y)
    torch.testing.assert_close(slope, Y)
