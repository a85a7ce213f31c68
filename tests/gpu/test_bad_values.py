"""Bad values must not break a GPU, and a broken or full one must not pass for bad values."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F

import pyro_devguide as dg
from pyro_devguide.capture.runtime.replay import Replay
from pyro_devguide.parallel import team
from pyro_devguide.svi import BlockSVI
from tests.support.paths import Y, adam, normal_mean, point_guide

pytestmark = pytest.mark.usefixtures("no_inductor")

INDICES = [0, 2], [0, 3], IndexError
USES = {
    "index": (lambda t, i: t[i], *INDICES),
    "gather": (lambda t, i: t.gather(0, i), [0, 2], [0, -1], IndexError),
    "index_select": (lambda t, i: t.index_select(0, i), *INDICES),
    "index_put": (lambda t, i: t.clone().index_put_((i,), t[:2]), *INDICES),
    "index_copy": (lambda t, i: t.index_copy(0, i, t[:2]), *INDICES),
    "index_fill": (lambda t, i: t.index_fill(0, i, 1.0), [-3, 2], [0, 3], IndexError),
    "scatter_reduce": (lambda t, i: t.scatter_reduce(0, i, t[:2], "sum"), *INDICES),
    "take": (lambda t, i: t.take(i), *INDICES),
    "embedding": (lambda t, i: F.embedding(i, t[:, None]), *INDICES),
    "nll_loss": (lambda t, i: F.nll_loss(t.expand(2, 3), i), [2, -100], [0, 3], IndexError),
    "poisson": (lambda t, x: t + torch.poisson(x), [1.0], [torch.nan], ValueError),
    "bce": (lambda t, x: F.binary_cross_entropy(t.sigmoid()[:1], x), [1.0], [1.5], ValueError),
    "multinomial": (lambda t, x: t[x.multinomial(2)], [1.0, 2.0], [1.0, -2.0], ValueError),
}


@pytest.mark.parametrize(("use", "good", "bad", "error"), USES.values(), ids=list(USES))
def test_a_bad_operand_is_an_ordinary_error_and_training_goes_on(gpu, use, good, bad, error):
    def model(operand):
        table = pyro.param("table", lambda: Y.to(gpu))
        pyro.factor("cost", -use(table, operand).square().sum())

    svi = dg.SVI(model, lambda operand: None, adam(), dg.SurrogateELBO(), compile=True)
    good, bad = (torch.tensor(each, device=gpu) for each in (good, bad))
    for _ in range(2):  # The first bad step is audited.
        svi.step(good)
        before = pyro.param("table").tolist()
        with pytest.raises(error, match="takes"):
            svi.step(bad)
        assert pyro.param("table").tolist() == before
    svi.step(good)
    assert "in a CUDA graph" in svi.explain() and pyro.param("table").tolist() != before


def test_a_bad_index_in_a_value_that_python_reads_is_an_ordinary_error(gpu):
    def model(y, rows):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("cost", -(z - y[0]).square() * (2.0 if y[rows].sum() > 3 else 1.0))

    svi, y = dg.SVI(model, dg.AutoDelta(model), adam(), dg.Trace_ELBO(), compile=True), Y.to(gpu)
    for step in range(12):
        svi.step(y, torch.tensor([step % 2 * 2], device=gpu))
    assert svi._router.current.forks
    with pytest.raises(IndexError):
        svi.step(y, torch.tensor([5], device=gpu))
    assert svi.step(y, torch.tensor([0], device=gpu)) > 0


def test_a_bad_index_breaks_the_simulated_device_for_good(sim):
    with pytest.raises(torch.AcceleratorError):
        Y.to(sim)[torch.tensor([3], device=sim)]
    with pytest.raises(torch.AcceleratorError):
        torch.ones(1, device=sim)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        torch.AcceleratorError("an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_the_machines_faults_are_raised(error, monkeypatch):
    def fail(*args):
        raise error

    svi = BlockSVI(normal_mean, point_guide, adam(), dg.SurrogateELBO())
    svi.steps(3, [Y], {})
    monkeypatch.setattr(Replay, "__call__", fail)
    for call in (lambda: svi.steps(3, [Y], {}), lambda: svi.step(Y)):
        with pytest.raises(RuntimeError) as caught:
            call()
        assert caught.value is error


def test_ranks_that_share_a_gpu_are_refused_by_name(sim, monkeypatch):
    class Properties:
        uuid = "first"

    def gather(items, item):
        items[:] = [item, (item[0], "second"), item]

    monkeypatch.setattr(torch.sim, "get_device_properties", lambda d: Properties, raising=False)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cpu:gloo,sim:nccl")
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    with pytest.raises(RuntimeError, match="Ranks 0 and 2 are on the same GPU"):
        team.Team(1, 3).total(Y.to(sim))
