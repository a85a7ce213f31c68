"""Steps as CUDA graphs, on the simulated device and on a real one."""

import gc
import types
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_devguide as dg
from benchmarks import workloads
from pyro_devguide.capture.runtime import cudagraph, inductor
from pyro_devguide.capture.runtime.replay import Replay
from pyro_devguide.svi import BlockSVI
from tests.support import simgraph
from tests.support.launches import Touching, counting, cuda_syncs
from tests.support.paths import Y, adam, normal_mean, point_guide, same_path

pytestmark = pytest.mark.usefixtures("no_inductor")


def svi_for(model, guide=point_guide, kind=dg.SVI, compile=True):
    return kind(model, guide, adam(), dg.SurrogateELBO(), compile=compile)


def past_the_audits(svi, *args):
    """Take steps until the next few are plain ones."""
    while not svi.compiled or (graph := svi._router.current).next_audit < graph.runs + 7:
        svi.step(*args)


def addresses_read(svi):
    return {tensor.data_ptr() for tensor in svi._router.current.step.backend._fixed}


@pytest.mark.parametrize(
    ("workload", "guide"),
    [
        (lambda: workloads.logistic(50, 3), dg.AutoDiagonalNormal),
        (lambda: workloads.logistic(50, 3), dg.AutoMultivariateNormal),
        (lambda: workloads.logistic(50, 3), dg.AutoLowRankMultivariateNormal),
        (lambda: workloads.network(100, 8), dg.AutoNormal),
        (lambda: workloads.counts(20, 3), dg.AutoNormal),
        (lambda: workloads.wide(20), dg.AutoNormal),
    ],
)
def test_a_step_is_one_launch_and_one_sync_with_no_copy_of_the_data(gpu, workload, guide):
    model, args = workload()
    args = [each.to(gpu) for each in args]
    svi = svi_for(model, guide(model), BlockSVI)
    past_the_audits(svi, *args)
    assert "replayed, in a CUDA graph" in svi.explain() and svi.backend == "cuda-graph"
    with counting(gpu) as counts:
        for _ in range(3):
            svi.step(*args)
    assert counts == {"launches": 3, "syncs": 3}
    with Touching(*args) as host:
        svi._router.current.step(*args)
    assert not host.operators and addresses_read(svi) >= {each.data_ptr() for each in args}
    with counting(gpu) as counts:
        svi.steps(3, args, {})
    assert counts == {"launches": 3}


def test_default_options_reach_a_graph_within_tens_of_steps(gpu):
    svi, y = svi_for(normal_mean, dg.AutoNormal(normal_mean), compile="auto"), Y.to(gpu)
    for _ in range(32):
        svi.step(y)
    assert "in a CUDA graph" in svi.explain()


def test_a_graph_draws_and_computes_what_replay_does(gpu, monkeypatch):
    def model(y):
        normal_mean(y * pyro.sample("rate", dist.Gamma(2.0, 1.0)))

    def guide(y):
        shape = pyro.param("shape", y.new_tensor(2.0), dist.constraints.positive)
        pyro.sample("rate", dist.Gamma(shape, 1.0))
        pyro.sample("z", dist.Normal(pyro.param("loc", y.new_zeros(())), 1.0))

    def run():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi, y = svi_for(model, guide), Y.to(gpu)
        return [svi.step(y) for _ in range(6)], svi.explain()

    graphed, text = run()
    assert "in a CUDA graph" in text
    monkeypatch.setattr(cudagraph, "obstacle", lambda program: "of this test")
    replayed, text = run()
    assert "There is no CUDA graph, because of this test." in text
    assert graphed == pytest.approx(replayed, rel=1e-5)


def test_a_graph_keeps_the_constants_that_it_reads(gpu):
    model, args = workloads.recurrent(6)
    svi, args = svi_for(model, dg.AutoNormal(model)), [each.to(gpu) for each in args]
    svi.step(*args)
    gc.collect()
    assert svi.step(*args) > 0 and "in a CUDA graph" in svi.explain()


def test_the_stand_in_notices_freed_memory_and_syncs(sim):
    x, graph = torch.ones(3, device=sim), simgraph.Graph()
    with simgraph.stream(simgraph.Stream()):
        graph.capture_begin()
        y = x * 2
        graph.capture_end()
        assert y.isnan().all()
        x.add_(1)
        graph.replay()
        assert y.tolist() == [4, 4, 4]
        del x
        with pytest.raises(AssertionError, match="freed"):
            graph.replay()
        graph.capture_begin()
        with pytest.raises(torch.AcceleratorError, match="not permitted"):
            y.sum().item()
        with pytest.raises(torch.AcceleratorError, match="previous error"):
            graph.capture_end()


def on_device(y, weight=1.0):
    """A model that Pyro's own ELBO can run on a device."""
    z = pyro.sample("z", dist.Normal(y.new_zeros(()), 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(z * weight, 1.0), obs=y)


def guide_on_device(y, *_):
    pyro.sample("z", dist.Delta(pyro.param("point", lambda: y.new_zeros(()))))


def follows_pyro(arguments, model=on_device, steps=12):
    def scenario():
        return model, guide_on_device, lambda step, svi: svi.step(*arguments(step))

    return same_path(scenario, steps=steps)


def test_arguments_that_move_are_copied_until_they_settle(gpu, monkeypatch):
    monkeypatch.setattr(cudagraph, "_SETTLED", 3)
    first, second = Y.to(gpu), (Y * 3).to(gpu)
    with counting(gpu) as counts:
        svi = follows_pyro(lambda i: [first if i < 2 else second + i if i < 6 else second])
    assert counts["captures"] == 3 and first.tolist() == Y.tolist()
    assert second.data_ptr() in addresses_read(svi)


def test_an_argument_that_moves_gets_what_the_model_writes_to_it(gpu):
    def model(y, calls):
        on_device(y * calls.add_(1))

    svi, y = svi_for(model, guide_on_device), Y.to(gpu)
    counters = [torch.zeros((), device=gpu) for _ in range(2)]
    for step in range(7):
        svi.step(y, counters[step % 2])
    assert [each.item() for each in counters] == [4, 3] and "in a CUDA graph" in svi.explain()


def test_scalars_on_the_host_are_read_live_and_cost_no_sync(gpu):
    y, weight = Y.to(gpu), torch.ones(())

    def model(y):
        dist.Normal(0.0, weight)  # Its check runs on the host.
        on_device(y, weight.sqrt())

    svi = follows_pyro(lambda step: (weight.fill_(1.0 + step), [y])[1], model)
    past_the_audits(svi, y)
    with counting(gpu) as counts:
        svi.step(y)
    assert counts == {"launches": 1, "syncs": 1}
    weight.fill_(-1.0)
    with pytest.raises(ValueError, match="scale"):
        svi.step(y)


def test_numbers_that_change_reach_the_graph(gpu):
    y = Y.to(gpu)
    svi = follows_pyro(lambda step: [y, 1.0 + step / 10])
    past_the_audits(svi, y, 0.5)
    with counting(gpu) as counts:
        svi.step(y, 0.7)
    assert counts == {"launches": 1, "syncs": 1}


def test_each_way_of_a_fork_has_its_graph(gpu):
    def model(y):
        on_device(y if y.sum() > 0 else y * y)

    both = Y.to(gpu), -Y.to(gpu)
    svi = follows_pyro(lambda step: [both[step % 2]], model, steps=16)
    assert svi._router.current.forks and "in a CUDA graph" in svi.explain()


def test_a_differentiable_loss_outlives_the_next_launch(gpu):
    elbo, y = dg.JitTrace_ELBO(), Y.to(gpu)
    losses = [elbo.differentiable_loss(on_device, guide_on_device, y * k) for k in (1, 2, 3)]
    slopes = [torch.autograd.grad(each, pyro.param("point"))[0].item() for each in losses]
    assert slopes == pytest.approx([-7, -14, -21]) and "in a CUDA graph" in elbo.explain()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y * torch.linalg.eigvalsh(y.diag()), "the operator aten._linalg_eigh"),
        (lambda y: y + torch.poisson(y.cpu() * 0).to(y), "the work is spread over cpu and"),
    ],
)
def test_explain_says_why_there_is_no_graph(gpu, change, reason):
    y = Y.to(gpu)
    svi = follows_pyro(lambda step: [y], lambda y: on_device(change(y)), steps=3)
    assert f"There is no CUDA graph, because {reason}" in svi.explain()


def test_a_failed_capture_leaves_no_trace(sim, monkeypatch):
    replay = Replay.__call__

    def waiting(self, tensors):
        tensors[0].sum().item()
        return replay(self, tensors)

    monkeypatch.setattr(Replay, "__call__", waiting)
    svi = follows_pyro(lambda step: [Y.to(sim)], steps=3)
    assert "no CUDA graph, because capturing it failed" in svi.explain()
    assert torch.sim.current_stream() is simgraph.DEFAULT_STREAM
    assert torch.rand(2, device=sim).shape == (2,)


def test_other_threads_cannot_spoil_a_capture(sim):
    svi = follows_pyro(lambda step: [Y.to(sim)], steps=1)
    assert svi._router.current.step.backend._graph.mode == "thread_local"


def test_compiled_code_follows_and_gets_a_graph_of_its_own(sim, monkeypatch):
    def backends(self, tensors):
        yield inductor.Inductor(Replay(self._program.tape), rolled=False)

    y = Y.to(sim)
    svi = follows_pyro(lambda step: [y], steps=2)
    monkeypatch.setattr(inductor.InductorCompilation, "backends", backends)
    svi._router.current.step.compile()
    assert svi.step(y) > 0 and "run by Inductor, in a CUDA graph" in svi.explain()


def test_counting_cuda_syncs_survives_torchs_first_warning(monkeypatch):
    modes = []

    def switch(mode):
        modes.append(mode)
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", switch)
    with cuda_syncs() as waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert modes == ["warn", "default"] and waits.total() == 1


def test_graphs_that_are_alive_share_no_stream(sim, monkeypatch):
    monkeypatch.setattr(simgraph, "POOL", [simgraph.Stream(), simgraph.Stream()])
    y = Y.to(sim)
    lasting = follows_pyro(lambda step: [y], steps=2)
    for _ in range(3):
        assert "in a CUDA graph" in follows_pyro(lambda step: [y], steps=2).explain()
        gc.collect()
        lasting._router.current.step.run()
    others = [follows_pyro(lambda step: [y], steps=2) for _ in range(2)]
    assert "other graphs have all the streams" in others[-1].explain()


def test_memory_is_freed_before_a_capture_and_none_is_begun_for_a_step_that_waits(sim, monkeypatch):
    calls, begin, replay = [], simgraph.Graph.capture_begin, Replay.__call__
    monkeypatch.setattr(torch.sim, "empty_cache", lambda: calls.append("free"))
    monkeypatch.setattr(
        simgraph.Graph, "capture_begin", lambda *a, **k: (calls.append("begin"), begin(*a, **k))
    )
    y = Y.to(sim)
    follows_pyro(lambda step: [y], steps=1)
    assert calls == ["free", "begin"]
    monkeypatch.setattr(Replay, "__call__", lambda *a: (y.sum().item(), replay(*a))[1])
    assert "waits for the host" in follows_pyro(lambda step: [y], steps=1).explain()
    assert len(calls) == 2


def test_what_a_step_keeps_and_selects_stays_in_its_graph(gpu):
    kept, y = types.SimpleNamespace(average=torch.zeros((), device=gpu)), Y.to(gpu)

    def model(y):
        error = y - pyro.param("mean", lambda: y.new_zeros(()))
        kept.average = 0.5 * kept.average + error.detach().mean()
        pyro.factor("cost", -error[error > 0].square().sum())

    optim = pyro.optim.ExponentialLR(
        {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.0}, "gamma": 0.9}
    )
    svi = dg.SVI(model, lambda y: None, optim, dg.Trace_ELBO(), compile=True)
    past_the_audits(svi, y)
    kept.average = torch.zeros((), device=gpu)
    with counting(gpu) as counts:
        svi.step(y)
    assert "in a CUDA graph" in svi.explain() and counts["syncs"] == 1
    assert kept.average.item() == pytest.approx(Y.mean().item())
