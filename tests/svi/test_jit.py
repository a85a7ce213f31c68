import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer

import pyro_devguide as dg
from tests.support.paths import Y, adam, normal_mean, point_guide, runs_model

NAMES = ["Trace_ELBO", "TraceGraph_ELBO", "TraceMeanField_ELBO", "TraceEnum_ELBO"]


@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no sample sites")
@pytest.mark.parametrize("name", NAMES)
def test_under_pyros_svi(name):
    paths = []
    for elbo in (infer.Trace_ELBO(), getattr(dg, f"Jit{name}")(ignore_jit_warnings=True)):
        pyro.clear_param_store()
        svi = infer.SVI(normal_mean, point_guide, adam(), elbo)
        paths.append([svi.step(Y[: 2 + step % 2] + step) for step in range(12)])
    assert paths[1] == pytest.approx(paths[0], rel=1e-5)
    assert not runs_model(lambda: svi.step(Y))


@pytest.mark.parametrize("local", [False, True])
def test_under_a_torch_optimiser(local, monkeypatch):
    monkeypatch.setattr(pyro.nn.module, "_MODULE_LOCAL_PARAMS", local)
    guide = dg.AutoDelta(normal_mean)
    guide.initialize(Y)
    elbo = dg.JitTrace_ELBO()
    loss = elbo(normal_mean, guide)
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (loss(Y) / 2).backward()
        optimizer.step()
    assert guide.median()["z"].item() == pytest.approx(7 / 4, abs=1e-3)
    assert "captured" in elbo.explain()


def test_one_elbo_serves_several_models():
    elbo = dg.JitTrace_ELBO()
    models = [lambda y=y: normal_mean(y) for y in (Y, Y + 5)]
    for model in models * 2:
        expected = infer.Trace_ELBO().loss(model, point_guide)
        assert elbo.differentiable_loss(model, point_guide).item() == pytest.approx(expected)


def test_bad_data_names_its_site():
    def model(y):
        pyro.sample("visits", dist.Poisson(pyro.param("rate", torch.tensor(1.0))), obs=y)

    def guide(y):
        pass

    elbo = dg.JitTrace_ELBO()
    elbo.loss_and_grads(model, guide, torch.tensor(2.0))
    with pytest.raises(ValueError, match="visits"):
        elbo.loss_and_grads(model, guide, torch.tensor(-2.0))
