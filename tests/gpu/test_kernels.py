"""Steps are right and batched where CUDA's kernels differ from the CPU's."""

import copy
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_devguide as dg
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.record.unfused import unfused
from pyro_devguide.svi.optim.rules import Segments
from tests.support.paths import Y, adam, same_path

pytestmark = pytest.mark.usefixtures("no_inductor", "no_compiler")


def no_guide(*args):
    pass


def trained(model, *args, optim=adam, steps=2):
    svi = dg.SVI(model, no_guide, optim(), dg.SurrogateELBO(), compile=True)
    for _ in range(steps):
        svi.step(*args)
    return svi


class CudnnBatchNorm(nn.BatchNorm1d):
    """It calls what torch chooses on CUDA, for three dimensions or more."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return torch.cudnn_batch_norm(x, self.weight, self.bias, *statistics, True, 0.1, 1e-5)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GRUCell(3, 4), (2, 3)),
        (lambda: nn.LSTMCell(3, 4), (2, 3)),
        (lambda: nn.LSTMCell(3, 4, bias=False), (2, 3)),
        (lambda: nn.GRU(3, 4), (3, 2, 3)),
        (lambda: nn.LSTM(3, 4, bidirectional=True), (2, 2, 3)),
        (lambda: CudnnBatchNorm(3), (4, 3, 2)),
    ],
)
def test_fused_layers_are_taken_apart_and_train_as_in_pyro(gpu, make, shape):
    # In float64, which TF32 leaves alone.
    x, layers, first = torch.randn(shape).double().to(gpu), [], make().double()

    def scenario():
        layers.append(layer := copy.deepcopy(first).to(gpu))

        def model():
            out = pyro.module("layer", layer)(x)
            pyro.factor("cost", -((out[0] if isinstance(out, tuple) else out) - 1).square().sum())

        return model, no_guide, lambda step, svi: svi.step()

    svi = same_path(scenario, lambda: pyro.optim.SGD({"lr": 0.01}), steps=3)
    operators = str([node.op for node in svi._router.current.step.program.tape.nodes])
    assert "in a CUDA graph" in svi.explain()
    assert "fused" not in operators and "cudnn" not in operators
    torch.testing.assert_close(*(list(layer.buffers()) for layer in layers))


def test_recurrent_layers_avoid_cudnn_only_while_they_are_recorded(gpu):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[op._opname] = torch.backends.cudnn.enabled
            return op(*args, **(kwargs or {}))

    layer, x, seen = nn.GRU(1, 1).to(gpu), torch.ones(1, 1, 1, device=gpu), {}
    with unfused(), Spy():
        layer(x)[0].exp()
    assert not seen["sigmoid"] and seen["exp"]
    seen.clear()
    with Spy():
        layer(x)
    assert "sigmoid" not in seen


def test_dropout_is_batched_like_other_noise(device):
    def size(sites):
        def model(y):
            scale = pyro.param("scale", lambda: y.new_ones(()))
            for i in range(sites):
                pyro.factor(f"cost_{i}", torch.native_dropout(y * (scale + i), 0.5, True)[0].sum())

        return trained(model, Y.to(device), steps=1)._router.current.step.batched_operators

    assert size(10) == size(20)


def test_dropout_keeps_its_law_and_its_mask_in_a_rerun(gpu):
    def model(y):
        scale = pyro.param("scale", lambda: y.new_ones(()))
        pyro.factor("cost", -nn.functional.dropout(y * scale, 0.75).sum())

    y, losses = torch.ones(1, device=gpu), []
    router = trained(model, y, optim=lambda: pyro.optim.SGD({"lr": 0.0}), steps=1)._router
    for _ in range(40):
        losses.append(router.current.step.run()[0][0].item())
        with router.retrying(router.current):
            assert nn.functional.dropout(y, 0.75).item() == losses[-1]
    assert set(losses) == {0, 4} and 3 < losses.count(4) < 20


def test_an_operator_that_vmap_refuses_is_looped():
    def function(x):
        return [torch.histogramdd(x, [torch.tensor([-9.0, 0.0, 9.0])] * 2)[0]]

    points = torch.randn(3, 5, 2)
    with torch.no_grad():
        (counts,), valid = CapturedFunction.record(function, points[0]).map(3, [points], [], True)
    assert valid.all() and torch.equal(counts, torch.stack([function(x)[0] for x in points]))


def test_weights_that_share_a_block_stay_in_it():
    block = torch.zeros(4, 2)
    weights = [nn.Parameter(row) for row in (*block, *(torch.zeros(2) for _ in range(20)))]

    def model():
        for i, weight in enumerate(weights):
            pyro.factor(f"cost_{i}", pyro.param(f"w_{i}", weight).sum())

    for _ in range(2):  # The second finds the others in the first one's pool.
        bundles = trained(model)._router.current.flat.bundles
        assert [len(each.members) for each in bundles] == [1, 1, 1, 1, 20]
    torch.testing.assert_close(block, torch.full((4, 2), 0.4))


def test_batched_products_are_accepted_with_tf32(gpu, request):
    def model(x, y):
        weights = pyro.param("weights", lambda: x.new_ones(32, 32) + torch.randn(32, 32).to(x))
        for i in range(len(x)):
            pyro.sample(f"y_{i}", dist.Normal(weights.mv(x[i]), 1.0).to_event(1), obs=y[i])

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert "in a CUDA graph" in trained(model, *torch.randn(2, 8, 32).to(gpu)).explain()


def test_equal_gradients_are_clipped_to_equal_updates(gpu):
    slopes = torch.randn(20, 50).exp().to(gpu)

    def model():
        for i, slope in enumerate(slopes):
            pyro.factor(f"cost_{i}", (pyro.param(f"w_{i}", torch.zeros_like(slope)) * slope).sum())

    def run():
        pyro.clear_param_store()
        trained(model, optim=lambda: pyro.optim.SGD({"lr": 1.0}, {"clip_norm": 1.0}), steps=1)
        return torch.stack([pyro.param(f"w_{i}") for i in range(20)]).cpu()

    first = run()
    assert torch.equal(first, run())
    torch.testing.assert_close(first.norm(dim=1), torch.ones(20))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=12))
def test_segments_add_up_each_stretch(sizes):
    terms = torch.arange(float(sum(sizes)))
    expected = torch.cat([part.sum().expand(len(part)) for part in terms.split(sizes)])
    assert torch.equal(Segments(sizes, terms.device).totals(terms), expected)
