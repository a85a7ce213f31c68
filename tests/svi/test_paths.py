"""Which path a step takes, on each device, and that the paths agree."""

import copy
import subprocess
import sys
import types

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer

import pyro_devguide as dg
from benchmarks import workloads
from pyro_devguide.capture import tiering
from pyro_devguide.capture.batch import schedule
from pyro_devguide.capture.function import WrongResult
from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.loops import pointwise
from pyro_devguide.capture.runtime import executable, inductor, native
from pyro_devguide.svi import BlockSVI
from tests.support.paths import Y, adam, normal_mean, point_guide, runs_model


def losses(workload, steps=12, device="cpu", guide=dg.AutoNormal):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    model, args = workload()
    svi = dg.SVI(model, guide(model), adam(), dg.SurrogateELBO(), compile=True)
    args = [a.to(device) for a in args]
    return torch.tensor([svi.step(*args) for _ in range(steps)]), svi


def gamma_guide(model):
    def guide(*args):
        for name in ("first", "second"):
            shape = pyro.param(name + "_shape", torch.tensor(2.0), dist.constraints.positive)
            pyro.sample(name, dist.Gamma(shape, 1.0))

    return guide


def two_rates():
    def model():
        for name, rate in (("first", 1.0), ("second", 3.0)):
            pyro.sample(name, dist.Exponential(rate))

    return model, ()


def unrolled(turn, count):
    def model():
        rate, state = (
            pyro.sample("rate", dist.Beta(2.0, 2.0)),
            pyro.sample("u", dist.Beta(2.0, 2.0)),
        )
        for _ in range(count):
            state = turn(state, rate)
        pyro.sample("y", dist.Normal(state, 1.0), obs=torch.tensor(0.5))

    return model, ()


def logistic_growth():
    """Inductor's defaults would write this out three times over at each turn."""
    return unrolled(lambda u, rate: u + 0.1 * rate * u * (1 - u), 24)


def correlated_doubles():
    def model(y):
        factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(3), scale_tril=factor), obs=y)

    return model, (torch.tensor([0.5, -1.0, 0.2], dtype=torch.float64),)


@pytest.mark.parametrize(
    ("workload", "guide"),
    [
        (lambda: workloads.wide(110), dg.AutoNormal),
        (two_rates, gamma_guide),
        (logistic_growth, dg.AutoNormal),
        (correlated_doubles, dg.AutoNormal),
        (workloads.logistic, dg.AutoMultivariateNormal),
        (workloads.counts, dg.AutoLowRankMultivariateNormal),
        (workloads.mixture, dg.AutoNormal),
        (workloads.network, dg.AutoNormal),
        pytest.param(lambda: workloads.ragged(45), dg.AutoNormal, marks=pytest.mark.slow),
        pytest.param(lambda: workloads.recurrent(120), dg.AutoNormal, marks=pytest.mark.slow),
        (lambda: workloads.gru(20), dg.AutoNormal),
    ],
)
def test_native_and_replayed_steps_agree(workload, guide, monkeypatch):
    compiled, svi = losses(workload, guide=guide)
    assert "run as native code." in svi.explain()
    frozen = next(iter(pyro.get_param_store().values())).unconstrained().requires_grad_(False)
    assert not svi._router.current.flat.ready() and not frozen.requires_grad
    monkeypatch.setenv("CC", "no-such-compiler")
    replayed, svi = losses(workload, guide=guide)
    assert "replayed: no C compiler" in svi.explain() and svi.compiled
    torch.testing.assert_close(compiled, replayed, rtol=1e-4, atol=0)


@pytest.fixture
def inductor_on_the_cpu(monkeypatch):
    """Stands in for an accelerator, which the native back end does not cover."""
    monkeypatch.setattr(native, "covers", lambda tape: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "guide", "path"),
    [
        (lambda: workloads.wide(110), dg.AutoNormal, "by Inductor."),
        (two_rates, gamma_guide, "by Inductor."),
        (logistic_growth, dg.AutoNormal, "by Inductor."),
        (lambda: workloads.recurrent(120), dg.AutoNormal, "stretch of a recurrence"),
    ],
)
def test_inductor_and_native_steps_agree(workload, guide, path, request):
    expected, _ = losses(workload, guide=guide)
    request.getfixturevalue("inductor_on_the_cpu")
    actual, svi = losses(workload, guide=guide)
    assert path in svi.explain()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.usefixtures("inductor_on_the_cpu")
def test_a_chain_that_would_hang_inductor_is_replayed():
    _, svi = losses(lambda: unrolled(lambda u, rate: u * u, 40), steps=2)
    assert svi.compiled and "too long to compile" in svi.explain()


@pytest.fixture
def wrong_logarithm(monkeypatch):
    monkeypatch.setitem(pointwise._REAL, "log", lambda self: 1.01 * pointwise.log(self))


@pytest.mark.usefixtures("wrong_logarithm", "lenient")
def test_compiled_code_that_gives_wrong_answers_is_not_used():
    _, svi = losses(workloads.eight_schools)
    assert "replayed" in svi.explain() and "another result" in svi.explain()


@pytest.mark.usefixtures("wrong_logarithm")
def test_strict_mode_raises_on_wrong_answers():
    with pytest.raises(WrongResult):
        losses(workloads.eight_schools)


@pytest.mark.parametrize(
    ("owner", "name"), [(Builder, "node"), (schedule, "batches"), (executable, "fuse")]
)
def test_our_own_bugs_are_raised_in_strict_mode_and_else_cost_only_speed(
    owner, name, monkeypatch, request, recwarn
):
    def broken(*args):
        raise KeyError("our bug")

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(KeyError, match="our bug"):
        losses(workloads.eight_schools)
    request.getfixturevalue("lenient")
    found, svi = losses(workloads.eight_schools)
    assert found.isfinite().all() and "KeyError: 'our bug'" in svi.explain()


@pytest.mark.usefixtures("no_compiler")
def test_conjugate_posterior_on_each_device(device):
    y = torch.tensor([1.0, 2.0, 4.0], device=device)
    guide = dg.AutoDiagonalNormal(normal_mean)
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
    svi = dg.SVI(normal_mean, guide, optim, dg.SurrogateELBO(sticking_the_landing=True))
    for _ in range(400):
        svi.step(y)
    assert svi.compiled and guide.loc.device == device
    assert (guide.loc.item(), guide.scale.item()) == pytest.approx((7 / 4, 1 / 2), abs=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("workload", [workloads.eight_schools, lambda: workloads.wide(50)])
def test_inductor_on_a_gpu_agrees_with_the_cpu(workload):
    if not inductor._has_triton():
        pytest.skip("Triton is missing, or does not know this GPU")

    def guide(model):
        return dg.AutoDelta(model, dg.init_to_feasible)

    expected, _ = losses(workload, 100, guide=guide)
    actual, svi = losses(workload, 100, "cuda", guide)
    assert "in a CUDA graph" in svi.explain()
    assert "run by Inductor" in svi.explain()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_auto_moves_up_by_counts():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO())
    compiled = []
    for _ in range(40):
        svi.step(Y, 1.0 + len(compiled))
        compiled.append(svi.compiled)
    assert compiled == [False] * 30 + [True] * 10 and "Captures: 1." in svi.explain()
    assert "native code" in svi.explain()


def test_auto_captures_a_large_model_sooner():
    model, args = workloads.wide(150)
    svi = dg.SVI(model, dg.AutoNormal(model), adam(), dg.SurrogateELBO())
    for _ in range(5):
        svi.step(*args)
    assert "native code" in svi.explain()


@pytest.mark.usefixtures("inductor_on_the_cpu")
def test_auto_waits_for_a_slow_compiler():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO())
    for _ in range(40):
        svi.step(Y)
    assert "long enough to pay" in svi.explain()
    compilation = svi._router.current.step.compilation
    assert not tiering.AUTO.compiles(1000, tiering.Work(200, 350, 1000), compilation)
    assert tiering.AUTO.compiles(10**5, tiering.Work(200, 350, 1000), compilation)


def test_later_graphs_are_compiled_only_once_they_have_lasted():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO(), compile=True)
    for rows in range(1, 5):
        svi.step(torch.ones(rows))
    assert "long enough to pay" in svi.explain()
    for _ in range(1000):
        svi.step(torch.ones(4))
    assert "native code" in svi.explain()


def test_auto_does_not_capture_a_case_that_never_recurs():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO())
    with pytest.warns(dg.CaptureWarning, match="would not pay.*shapes"):
        for rows in range(1, 310):
            svi.step(torch.ones(rows))
    assert svi._router.graphs.captures == 0


@pytest.mark.usefixtures("no_compiler")
def test_auto_spends_little_on_graphs_that_save_nothing():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO())
    with pytest.warns(dg.CaptureWarning, match="would not pay"):
        for step in range(300):
            svi.step(torch.ones(1 + step // 2))
    assert svi._router.graphs.captures == 3
    assert "Graphs have served 3 of 300 steps" in svi.explain()


@pytest.mark.usefixtures("no_compiler")
def test_a_step_under_a_plain_block_is_captured():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO(), compile=True)
    with pyro.poutine.trace() as outer, pyro.poutine.scale(scale=3.0), pyro.poutine.block():
        first = svi.step(Y)
    assert svi.compiled and not outer.trace.nodes
    assert first == pytest.approx(-dist.Normal(0.0, 1.0).log_prob(torch.cat([Y, Y[:1] * 0])).sum())


def test_compile_false_never_captures():
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO(), compile=False)
    assert all(runs_model(lambda: svi.step(Y)) for _ in range(15))
    assert "compile=False" in svi.explain()
    with pytest.raises(ValueError, match="compile must be"):
        dg.SVI(normal_mean, point_guide, adam(), dg.SurrogateELBO(), compile="always")


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no sample sites")
@pytest.mark.parametrize(
    "make_loss",
    [
        infer.Trace_ELBO,
        dg.JitTrace_ELBO,
        lambda: dg.SurrogateELBO().differentiable_loss,
        lambda: dg.JitTrace_ELBO().differentiable_loss,
        lambda: infer.TraceEnum_ELBO(max_plate_nesting=1),
        lambda: dg.TraceEnum_ELBO(),
    ],
)
def test_other_losses_are_captured(make_loss):
    svi = dg.SVI(normal_mean, point_guide, adam(), make_loss(), compile=True)
    for _ in range(150):
        svi.step(Y)
    assert svi.compiled and pyro.param("point").item() == pytest.approx(7 / 4, abs=0.01)


@pytest.mark.usefixtures("no_compiler")
def test_tensors_that_are_not_pyro_params_still_get_gradients():
    shift = torch.zeros((), requires_grad=True)
    optim = pyro.optim.SGD({"lr": 0.0})
    svi = dg.SVI(lambda: normal_mean(Y + shift), point_guide, optim, dg.Trace_ELBO(), compile=True)
    for _ in range(3):
        svi.step()
    assert svi.compiled and shift.grad == 3 * Y.sum()
    assert not copy.deepcopy(svi).compiled


@pytest.mark.usefixtures("no_compiler")
def test_a_block_skips_bad_steps():
    def guide():
        noise = torch.rand(())
        pyro.sample("z", dist.Delta(pyro.param("point", torch.tensor(0.0)) + (noise - 0.3).log()))

    svi = BlockSVI(lambda: normal_mean(Y), guide, adam(), dg.SurrogateELBO())
    bad = svi.steps(400, [], {}).isnan().sum().item()
    assert svi.compiled and 90 < bad < 150
    assert svi.optim.get_state()["point"]["state"][0]["step"] == 400 - bad


@pytest.mark.usefixtures("lenient")
@pytest.mark.slow
def test_a_torch_without_the_private_interfaces_runs_eagerly():
    script = """
import sys, warnings, pyro, torch, torch._dynamo
del torch._C._storage_address
sys.modules["torch._C._dynamo.guards"] = None
import pyro_devguide as dg
model = lambda: pyro.sample("z", pyro.distributions.Normal(3.0, 1.0))
optim = pyro.optim.Adam({"lr": 0.1})
svi = dg.SVI(model, dg.AutoDelta(model), optim, dg.Trace_ELBO(), compile=True)
with warnings.catch_warnings(record=True) as caught:
    losses = [svi.step() for _ in range(200)]
print([w.category.__name__ for w in caught], round(losses[-1], 2))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "['CaptureWarning'] 0.92", result.stderr


@pytest.mark.usefixtures("no_compiler")
def test_a_site_with_no_entries_is_captured():
    def model(y):
        pyro.sample("none", dist.Normal(0.0, 1.0).expand([0]).to_event(1))
        normal_mean(y)

    assert losses(lambda: (model, (Y,)), steps=2)[1].compiled


def test_a_step_that_is_mostly_arithmetic_is_compiled_only_from_what_it_has_saved():
    work = tiering.Work(recorded=200, replayed=400, elements=3_000_000)
    native = types.SimpleNamespace(is_quick=True, calls_native_code=False, cost=2e5, cold_cost=7e5)
    assert not tiering.AUTO.compiles_at_once(0, work, native)
    assert tiering.AUTO.compiles_at_once(0, work._replace(elements=1000), native)
    first = next(runs for runs in range(10**4) if tiering.AUTO.compiles(runs, work, native))
    assert 1 <= first * (work.eager - work.replay) / native.cold_cost < 2
