"""Values and gradients of cdist against the dense definition in float64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_devguide as dg
from pyro_devguide.ops import blocks, products
from tests.support.matrices import (
    LAYOUTS,
    in_layout,
    random_rows,
    reference,
    reference_with_gradients,
)

every_pair = pytest.mark.parametrize(
    "layouts", list(itertools.product(LAYOUTS, LAYOUTS)), ids="-".join
)
main_pairs = pytest.mark.parametrize(
    "layouts", list(itertools.product(["dense", "coo"], repeat=2)), ids="-".join
)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def real_device(request):
    """The devices that have sparse tensors."""
    return torch.device(request.param)


def force(patch, method, block):
    """Make small matrices take the paths that large ones do."""
    patch.setattr(blocks, "CPU_BLOCK", block)
    patch.setattr(blocks, "ACCELERATOR_BLOCK", block)
    cost = 1e30 if method == "spread" else 0
    patch.setattr(products, "_GATHERED_PAIR_COST", cost)
    patch.setattr(products, "_NATIVE_PAIR_COST", cost)
    if method == "gathered join":
        patch.setattr(products, "_has_native_join", lambda: False)


def check(a, b, layouts, device="cpu", squared=False, masked=False, tolerance=1e-11):
    """Distances must be right one by one, and gradients relative to the terms that they sum."""
    grad = torch.randn(len(a), len(b)).to(a.dtype)
    expected, *expected_grads = reference_with_gradients(a, b, grad, squared)
    sides = [
        in_layout(x.to(device), layout).requires_grad_()
        for x, layout in zip((a, b), layouts, strict=True)
    ]
    result = dg.cdist(*sides, squared=squared, masked=masked)
    assert (result.dtype, result.device) == (a.dtype, torch.device(device))
    assert_close(result.cpu().double(), expected, rtol=tolerance, atol=0)

    grads = torch.autograd.grad(result, sides, grad.to(device))
    terms = grad.abs() * (2 * expected.sqrt() if squared else 1)
    for dim, dense, side, got, want in zip(
        (1, 0), (a, b), sides, grads, expected_grads, strict=True
    ):
        assert got.dtype == side.dtype
        assert got.layout == (torch.sparse_coo if side.layout == torch.sparse_csc else side.layout)
        if masked and side.layout != torch.strided:
            assert got._nnz() == dense.count_nonzero()
            want = want * (dense != 0)
        error = (got.to_dense().cpu().double() - want).abs()
        assert (error <= tolerance * terms.sum(dim)[:, None]).all(), error.max()


@st.composite
def matrix_pairs(draw):
    """Two matrices with the rows that trouble cdist: empty, repeated, nearly repeated, offset."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from([torch.float64, torch.float32]))
    width = draw(st.sampled_from([30, 7, 200, 1, 0]))
    heights, densities = st.sampled_from([6, 11, 2, 1, 0]), st.sampled_from([0.15, 0.03, 0.6, 1, 0])
    a, b = (random_rows(draw(heights), width, draw(densities), dtype) for _ in "ab")
    for j in range(len(b) if len(a) else 0):
        twin = a[draw(st.integers(0, len(a) - 1))]
        match draw(st.sampled_from(["own", "own", "empty", "same", "near", "one more"])):
            case "empty":
                b[j] = 0
            case "same":
                b[j] = twin
            case "near":
                b[j] = twin * (1 + 10.0 ** -draw(st.integers(1, 6)) * torch.randn(width))
            case "one more":
                b[j] = twin + 1e-3 * (torch.arange(width) == j)
    offset = draw(st.sampled_from([0, 0, 2000, -3])) * (torch.arange(width) == 0)
    scale = draw(st.sampled_from([1, 1e4, 1e-4]))
    return (a + offset) * scale, (b + offset) * scale


@every_pair
@settings(max_examples=30)
@given(
    pair=matrix_pairs(),
    squared=st.booleans(),
    masked=st.booleans(),
    method=st.sampled_from(["join", "gathered join", "spread"]),
    block=st.sampled_from([2**18, 256, 8]),
)
def test_equals_dense(layouts, real_device, pair, squared, masked, method, block):
    tolerance = 1e-11 if pair[0].dtype == torch.float64 else 2e-5
    with pytest.MonkeyPatch.context() as patch:
        force(patch, method, block)
        check(*pair, layouts, real_device, squared, masked, tolerance)


@main_pairs
@pytest.mark.parametrize("method", ["join", "gathered join", "spread"])
@pytest.mark.parametrize("masked", [False, True])
def test_every_method_over_many_tiles(layouts, real_device, method, masked, monkeypatch):
    force(monkeypatch, method, block=256)
    a, b = random_rows(37, 60, 0.1), random_rows(141, 60, 0.1)
    b[-37:] = a * (1 + 1e-7 * torch.randn_like(a))
    b[3] = a[20]
    check(a, b, layouts, real_device, masked=masked)


@every_pair
@pytest.mark.parametrize("squared", [False, True])
def test_gradcheck(layouts, real_device, squared):
    """Perturbs the implicit zeros too."""
    a, b = (random_rows(n, 5, 0.4).to(real_device) for n in (3, 2))
    a[:, 0] += 1
    # gradcheck insists that a CSC leaf has a CSC gradient, so that layout is made inside.
    leaves = [
        in_layout(x, "dense" if layout == "csc" else layout).requires_grad_()
        for x, layout in zip((a, b), layouts, strict=True)
    ]

    def distances(*leaves):
        pairs = zip(leaves, layouts, strict=True)
        return dg.cdist(
            *(x.to_sparse_csc() if k == "csc" else x for x, k in pairs), squared=squared
        )

    assert torch.autograd.gradcheck(distances, leaves, masked=False, nondet_tol=1e-12)


@pytest.mark.parametrize("layout", ["coo", "uncoalesced", "csr"])
@pytest.mark.parametrize("masked", [False, True])
def test_gradcheck_of_stored_values_as_parameters(layout, real_device, masked):
    a = in_layout(random_rows(4, 6, 0.5).to(real_device), layout)
    b = random_rows(3, 6, 0.5).to(real_device).to_sparse()

    def distances(values):
        if layout == "csr":
            x = torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), values, a.shape)
        else:
            x = torch.sparse_coo_tensor(a._indices(), values, a.shape)
        return dg.cdist(x, b, masked=masked)

    values = (a.values() if layout == "csr" else a._values()).clone().requires_grad_()
    assert torch.autograd.gradcheck(distances, [values], nondet_tol=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("squared", [False, True])
def test_second_derivatives_of_dense_sides(layout, real_device, squared):
    a = in_layout(random_rows(4, 9).to(real_device), layout).requires_grad_(layout == "dense")
    b = torch.randn(3, 9, dtype=torch.float64, device=real_device, requires_grad=True)
    for sides in (a, b), (b, a):
        assert torch.autograd.gradgradcheck(
            lambda a, b: dg.cdist(a, b, squared=squared), sides, fast_mode=True, nondet_tol=1e-12
        )


@pytest.mark.parametrize("vectorize", [False, True])
def test_hessian_is_finite_at_distance_zero(vectorize):
    a = random_rows(4, 5, 0.5)
    b = torch.cat([a[:1], torch.randn(1, 5)])
    hessian = torch.autograd.functional.hessian
    got = hessian(lambda b: dg.cdist(a.to_sparse(), b).sum(), b, vectorize=vectorize)
    assert_close(got, hessian(lambda b: reference(a, b).sum(), b))


def test_missing_derivatives_are_refused():
    a, b = random_rows(3, 4).to_sparse(), torch.randn(2, 4).double().requires_grad_()
    (first,) = torch.autograd.grad(dg.cdist(a, b).sum(), b, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), b, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third"):
        second.sum().backward()
    with pytest.raises(NotImplementedError, match="Detach the sparse side"):
        torch.autograd.grad(dg.cdist(a.requires_grad_(), b).sum(), a, create_graph=True)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("masked", [False, True])
def test_gradient_at_an_implicit_zero(layout, masked):
    a = in_layout(torch.tensor([[3.0, 0.0, 0.0]]), layout).requires_grad_()
    dg.cdist(a, torch.tensor([[0.0, 4.0, 0.0]]).to_sparse(), masked=masked).backward()
    assert_close(a.grad.to_dense(), torch.tensor([[0.6, 0.0 if masked else -0.8, 0.0]]))
    assert a.grad._nnz() == (1 if masked else 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_tensor_on_both_sides(layout):
    dense = random_rows(6, 20).requires_grad_()
    a = in_layout(dense, layout).requires_grad_()
    for _ in range(2):  # The second pass accumulates.
        dg.cdist(a, a).sum().backward()
        reference(dense, dense).sum().backward()
        assert_close(a.grad.to_dense(), dense.grad)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_gradient_flows_back_through_a_conversion(layout):
    a, b = random_rows(4, 9, 0.5).requires_grad_(), random_rows(3, 9)
    dg.cdist(a.to_sparse(layout=layout), b).sum().backward()
    assert_close(a.grad, reference_with_gradients(a, b, torch.ones(4, 3))[1])


def test_a_stored_zero_gets_a_masked_gradient():
    a = torch.sparse_coo_tensor([[0, 0], [0, 1]], [3.0, 0.0], (1, 3), requires_grad=True)
    dg.cdist(a, torch.tensor([[0.0, 4.0, 0.0]]), masked=True).backward()
    assert_close(a.grad.to_dense(), torch.tensor([[0.6, -0.8, 0.0]]))


@every_pair
def test_identical_rows_are_exactly_zero_apart(layouts, real_device):
    rows = 1e3 * random_rows(20, 500, 0.1, torch.float32).to(real_device)
    a, b = (in_layout(rows, layout).requires_grad_() for layout in layouts)
    diagonal = dg.cdist(a, b).diagonal()
    assert not diagonal.any()
    assert not any(g.to_dense().any() for g in torch.autograd.grad(diagonal.sum(), (a, b)))


def test_identical_rows_with_millions_of_entries_are_exactly_zero_apart():
    """Adding them up one by one, as sparse kernels do, stalls far short of the true sum."""
    row = torch.zeros(1, 10**7)
    row[0, : 2 * 10**6] = 1
    row[0, 0] = 2**12.1
    assert dg.cdist(row.to_sparse(), row).item() == 0


@main_pairs
@pytest.mark.parametrize("masked", [False, True])
def test_near_duplicates_of_large_norm_keep_their_digits(layouts, real_device, masked):
    a = 1e4 * random_rows(20, 500, 0.1, torch.float32)
    b = a + 0.01 * torch.randn_like(a) * (a != 0)
    plain = (a.square().sum(1) + b.square().sum(1) - 2 * (a * b).sum(1)).clamp(min=0).sqrt()
    assert (plain / (a - b).norm(dim=1) - 1).abs().min() > 0.5
    check(a, b, layouts, real_device, masked=masked, tolerance=1e-6)


@main_pairs
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(layouts, real_device, dtype):
    a, b = (300 * random_rows(n, 40, dtype=dtype) for n in (5, 6))  # Squares overflow float16.
    b[0] = a[0]
    check(a, b, layouts, real_device, tolerance=2 * torch.finfo(dtype).eps)


@main_pairs
def test_autocast_costs_no_digits(layouts):
    a, b = (random_rows(n, 40, dtype=torch.float32) for n in (5, 6))
    with torch.autocast("cpu", torch.bfloat16):
        check(a, b, layouts, tolerance=1e-6)


@main_pairs
def test_norms_that_overflow(layouts):
    a = torch.zeros(2, 12)
    a[0, 0], a[1, 1] = 1e25, -1e25
    b = a + torch.eye(12)[5] * 3
    result = dg.cdist(in_layout(a, layouts[0]), in_layout(b, layouts[1]))
    assert result.tolist() == [[3, torch.inf], [torch.inf, 3]]


@main_pairs
def test_a_nan_spoils_only_its_own_row(layouts):
    a = 1e4 * random_rows(5, 60, 0.1, torch.float32)
    b = a * (1 + 1e-6)
    b[2, 7] = torch.nan
    result = dg.cdist(in_layout(a, layouts[0]), in_layout(b, layouts[1]))
    assert_close(result, reference(a, b), equal_nan=True)


@every_pair
@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (0, 0, 4), (2, 3, 0), (2, 3, 4)])
def test_empty_matrices(layouts, shape):
    n, m, width = shape
    for masked in False, True:
        check(torch.zeros(n, width), torch.zeros(m, width), layouts, masked=masked)


def test_csr_as_scipy_leaves_it():
    """With 32-bit indices, unsorted columns and a repeated entry."""
    offsets, columns = torch.tensor([0, 3, 3]).int(), torch.tensor([2, 0, 2]).int()
    a = torch.sparse_csr_tensor(offsets, columns, torch.tensor([1.0, 3.0, 3.0]), (2, 20))
    result = dg.cdist(a.requires_grad_(), torch.zeros(1, 20), masked=True)
    assert result.tolist() == [[5], [0]]
    (grad,) = torch.autograd.grad(result.sum(), a)
    assert grad.col_indices().dtype == torch.int32
    assert_close(grad.values(), torch.tensor([0.6, 0.8]))


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), ()), ((), (2, 1)), ((1,), (2, 3)), ((2, 1), (3,)), ((0,), ()), ((0,), (2, 1))],
)
@pytest.mark.parametrize("sparse_gradient", [False, True])
def test_batch_dimensions_broadcast(a_batch, b_batch, sparse_gradient):
    a, b = (
        torch.randn(*batch, n, 7).double() if batch else random_rows(n, 7)
        for batch, n in ((a_batch, 4), (b_batch, 5))
    )
    sides = [
        x.clone().requires_grad_() if x.dim() > 2 else x.to_sparse().requires_grad_(sparse_gradient)
        for x in (a, b)
    ]
    result = dg.cdist(*sides)
    grad = torch.randn_like(result)
    result.backward(grad)
    expected, *expected_grads = reference_with_gradients(a, b, grad)
    assert_close(result, expected)
    for side, want in zip(sides, expected_grads, strict=True):
        if side.requires_grad:
            assert_close(side.grad.to_dense(), want)


@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        (torch.ones(2, 5), ValueError, r"columns.*\(2, 3, 4\).*\(2, 5\)"),
        (torch.ones(2, 4).double().to_sparse(), ValueError, "torch.float32.*torch.float64"),
        (torch.ones(2, 4, device="meta"), ValueError, "a is on cpu and b is on meta"),
        (torch.ones(2, 4).long(), ValueError, r"b is torch.int64.*b.float\(\)"),
        (torch.ones(4), ValueError, r"b has shape \(4,\)"),
        (torch.ones(2, 2, 4).to_sparse(), ValueError, "Only a dense side"),
        (torch.ones(2, 4).to_sparse(1), ValueError, "b has a dense one"),
        (torch.ones(2, 4).to_sparse_bsr((2, 2)), ValueError, "sparse_bsr"),
        (torch.ones(3, 2, 4), ValueError, "cannot broadcast"),
        (torch.ones(2, 4).numpy(), TypeError, "b is of type ndarray"),
        (torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 4)), ValueError, "column index out of"),
    ],
)
def test_bad_input_is_named(b, error, message):
    with pytest.raises(error, match=message):
        dg.cdist(torch.ones(2, 3, 4), b)
