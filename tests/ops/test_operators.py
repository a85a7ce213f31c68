"""cdist as an opaque operator: traced, mapped, and on other devices."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import pyro_devguide as dg
from pyro_devguide.ops import operators
from pyro_devguide.ops.layouts import Side
from tests.support.matrices import (
    in_layout,
    random_rows,
    reference,
    reference_with_gradients,
)

ops = torch.ops.pyro_devguide


@pytest.mark.parametrize("layout", ["dense", "uncoalesced"])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Of opcheck's own copies, in torch 2.14.
def test_opcheck(layout):
    x = Side.of(torch.randn(3, 9, dtype=torch.float64, requires_grad=True))
    operands = *x, *Side.of(in_layout(random_rows(4, 9), layout)), (3, 4, 9)
    torch.library.opcheck(ops.cdist.default, (*operands, False))
    result = ops.cdist(*operands, False).detach()
    torch.library.opcheck(ops.cdist_backward.default, (*operands, result + 1, result, False))


@pytest.mark.parametrize("layout", ["dense", "coo", "uncoalesced"])
def test_a_traced_graph_follows_new_values(layout):
    """The trace sees no near pair, and the replay does."""
    dense = random_rows(6, 30)
    a, grad = in_layout(dense, layout), torch.randn(2, 6, 3).double()

    def step(centres):
        result = dg.cdist(a, centres)
        return result, *torch.autograd.grad(result, centres, grad)

    graph = make_fx(step)(torch.randn(2, 3, 30).double().requires_grad_())
    targets = [node.target for node in graph.graph.nodes]
    assert targets.count(ops.cdist.default) == targets.count(ops.cdist_backward.default) == 1

    centres = dense.view(2, 3, 30) * (1 + 1e-9)
    expected, _, expected_grad = reference_with_gradients(dense, centres, grad)
    assert_close(graph(centres), (expected, expected_grad))


@pytest.mark.parametrize("layout", ["dense", "csr"])
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("swap", [False, True])
def test_nested_vmap(layout, needs_grad, swap):
    dense, centres = random_rows(4, 7), torch.randn(3, 2, 5, 7).double().requires_grad_()
    a = in_layout(dense, layout).requires_grad_(needs_grad)

    def distances(c):
        return dg.cdist(c, a).T if swap else dg.cdist(a, c)

    result = torch.vmap(torch.vmap(distances, in_dims=1))(centres.transpose(1, 2))
    grad = torch.randn_like(result)
    result.backward(grad)
    expected, a_grad, centres_grad = reference_with_gradients(dense, centres, grad)
    assert_close((result, centres.grad), (expected, centres_grad))
    if needs_grad:
        assert_close(a.grad.to_dense(), a_grad)


def test_vmap_over_both_sides_and_over_sparse_components():
    dense = torch.stack([torch.eye(4)[torch.randperm(4)] * torch.randn(4) for _ in range(3)])
    centres = torch.randn(3, 2, 4)
    assert_close(torch.vmap(dg.cdist)(dense, centres), reference(dense, centres))

    def from_components(values, rows, columns, c):
        return operators.distances(Side(values, rows, columns, "coo"), Side.of(c), (4, 2, 4), False)

    components = zip(*(Side.of(x.to_sparse())[:3] for x in dense), strict=True)
    result = torch.vmap(from_components)(*map(torch.stack, components), centres)
    assert_close(result, reference(dense, centres))


def test_vmap_over_the_backward_pass():
    dense, centres = random_rows(4, 7), torch.randn(2, 7).double().requires_grad_()
    result = dg.cdist(dense.to_sparse(), centres)
    grads = torch.randn(3, 4, 2).double()
    (got,) = torch.vmap(lambda g: torch.autograd.grad(result, centres, g))(grads)
    assert_close(got, torch.stack([reference_with_gradients(dense, centres, g)[2] for g in grads]))


@pytest.mark.parametrize("layouts", [("dense", "dense"), ("uncoalesced", "dense"), ("csr", "csc")])
def test_kernels_stay_on_the_device(layouts, device):
    """Through the operator, since the simulated device has no sparse tensors."""
    a, b = random_rows(5, 40, 0.1, torch.float32), random_rows(4, 40, 0.1, torch.float32)
    b[0] = a[2]
    x, y = (
        Side(*(part if part is None else part.to(device) for part in side[:3]), side.layout)
        for side in map(Side.of, map(in_layout, (a, b), layouts))
    )
    y.values.requires_grad_(y.layout == "dense")
    result = operators.distances(x, y, (5, 4, 40), squared=False)
    expected, _, expected_grad = reference_with_gradients(a, b, torch.ones(5, 4))
    assert result.device == device
    assert_close(result.cpu(), expected.float())
    if y.layout == "dense":
        result.sum().backward()
        assert_close(y.values.grad.cpu(), expected_grad.float())


@pytest.mark.slow
def test_first_use_is_quiet_and_leaves_dynamo_unimported():
    script = """
import sys, torch, pyro_devguide.ops as ops
a = torch.eye(50).to_sparse().requires_grad_()
ops.cdist(a, a).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr
