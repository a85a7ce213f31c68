"""What cdist allocates and which method it picks, by counting."""

import itertools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import pyro_devguide as dg
from pyro_devguide.ops import blocks, kernels, products
from tests.support.matrices import in_layout, random_rows, reference, reference_with_gradients


def peak_bytes(call):
    """The most memory that torch held at once for the call."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as run:
        call()
    events = [e for e in run.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def stretched(dense, width):
    """The same rows in COO layout, with their columns spread over a greater width."""
    coo = dense.to_sparse()
    indices = coo.indices() * torch.tensor([[1], [width // dense.shape[1]]])
    return torch.sparse_coo_tensor(indices, coo.values(), (len(dense), width)).coalesce()


@pytest.mark.parametrize(
    ("layout", "width"),
    [
        (torch.sparse_coo, 10**8),
        (torch.sparse_csr, 10**8),
        (torch.sparse_csc, 10**6),  # This layout itself holds a number for each column.
        (torch.sparse_coo, 10**17),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_memory_does_not_follow_the_columns(layout, width, masked):
    a, b = random_rows(12, 100, 0.1), random_rows(10, 100, 0.1)
    b[0] = a[0] * (1 + 1e-9)
    sides = [stretched(x, width).to_sparse(layout=layout).requires_grad_() for x in (a, b)]
    found = []

    def both_passes():
        result = dg.cdist(*sides, masked=masked)
        found.extend([result, *torch.autograd.grad(result.sum(), sides)])

    assert peak_bytes(both_passes) < 200_000
    expected, *expected_grads = reference_with_gradients(a, b, torch.ones(12, 10))
    assert_close(found[0], expected)
    for dense, got, want in zip((a, b), found[1:], expected_grads, strict=True):
        got = got.to_sparse()
        rows, columns = got.indices()
        narrow = torch.zeros_like(dense).index_put((rows, columns // (width // 100)), got.values())
        assert_close(narrow, want * (dense != 0) if masked else want)


@pytest.mark.parametrize("layouts", [("coo", "coo"), ("coo", "dense"), ("dense", "dense")])
@pytest.mark.parametrize("all_near", [False, True])
def test_work_is_a_bounded_block(layouts, all_near, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", 2**13)
    n = 150 if all_near else 900
    a, b = (random_rows(n, 60, 0.05, torch.float32) for _ in "ab")
    if all_near:  # One row without it keeps the common part from being shifted away.
        a[1:, :3], b[1:, :3] = 100, 100
    sides = [in_layout(x, k).requires_grad_() for x, k in zip((a, b), layouts, strict=True)]
    grad = torch.ones(n, n)
    peak = peak_bytes(lambda: dg.cdist(*sides, masked=True).backward(grad))
    assert peak < grad.nbytes + 2 * (a.nbytes + b.nbytes) + 160 * blocks.CPU_BLOCK


@pytest.mark.parametrize(("density", "method"), [(0.002, "_joined_tiles"), (0.09, "_spread_tiles")])
@pytest.mark.parametrize("frequent_columns", [0, 100])
def test_method_follows_density(density, method, frequent_columns, monkeypatch):
    """A few frequent columns, as text has, do not sway the choice for all the others."""
    monkeypatch.setattr(products, "_has_native_join", lambda: False)
    chosen = mock.Mock(wraps=getattr(products, method))
    monkeypatch.setattr(products, method, chosen)
    a = random_rows(200, 2000, density, torch.float32)
    a[:, :frequent_columns] = random_rows(200, frequent_columns, 0.7)
    result = dg.cdist(a.to_sparse(), a.to_sparse())
    assert chosen.call_count == 1
    assert_close(result[:20], reference(a[:20], a))


@pytest.mark.parametrize("layout", ["dense", "csr"])
def test_a_common_offset_does_not_make_every_pair_near(layout, monkeypatch):
    a, b = (random_rows(20, 200, 0.1, torch.float32) for _ in "ab")
    a[:, 0], b[:, 0] = 2000 + torch.rand(20), 2000 + torch.rand(20)
    monkeypatch.setattr(kernels, "exact_squared_distances", lambda *_: pytest.fail("near pairs"))
    assert_close(dg.cdist(in_layout(a, layout), in_layout(b, layout)), reference(a, b))


def test_a_large_result_is_an_ordinary_tensor():
    a = random_rows(1024, 30, dtype=torch.float32).requires_grad_()
    result = dg.cdist(a.detach().to_sparse(), a)
    assert_close(result, torch.cdist(a, a, compute_mode="donot_use_mm_for_euclid_dist"))
    assert result.requires_grad
    assert not result.add_(1).lt(1).any()
