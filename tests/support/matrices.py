"""Matrices in every layout that cdist takes, and a dense reference to compare it with."""

import warnings

import torch

LAYOUTS = ["dense", "coo", "uncoalesced", "csr", "csc"]

with warnings.catch_warnings():  # Torch gives these notices once in a process.
    warnings.simplefilter("ignore")
    torch.eye(1).to_sparse_csr()
    torch.sparse_coo_tensor([[0]], [1.0])


def in_layout(dense, layout):
    """A new leaf tensor that equals ``dense``."""
    dense = dense.detach().clone()
    if layout == "dense":
        return dense
    if layout == "uncoalesced":  # Every entry as two exact halves, out of order.
        coo = dense.to_sparse()
        indices = torch.cat([coo.indices().flip(1), coo.indices()], 1)
        values = torch.cat([coo.values().flip(0), coo.values()]) / 2
        return torch.sparse_coo_tensor(indices, values, dense.shape, check_invariants=True)
    return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"))


def random_rows(n, width, density=0.2, dtype=torch.float64):
    return torch.randn(n, width, dtype=dtype) * (torch.rand(n, width) < density)


def reference(a, b, squared=False):
    """Distances straight from their definition, with a gradient of zero at zero."""
    squares = (a[..., :, None, :] - b[..., None, :, :]).square().sum(-1)
    return squares if squared else squares.where(squares != 0, 1).sqrt() * (squares != 0)


def reference_with_gradients(a, b, grad, squared=False):
    a, b = (x.detach().cpu().double().requires_grad_() for x in (a, b))
    result = reference(a, b, squared)
    return result.detach(), *torch.autograd.grad(result, (a, b), grad.cpu().double())
