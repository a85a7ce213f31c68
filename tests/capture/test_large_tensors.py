"""What keeps a step on many rows from reading or allocating more than it must."""

import pytest
import torch

from pyro_devguide.capture.backends import tuning
from pyro_devguide.capture.backends.workspace import with_workspace
from tests.support.graphs import assert_replays

allocated = []


def test_a_function_of_expanded_numbers_is_stored_as_one_number():
    w = torch.randn(1000, requires_grad=True)
    step = assert_replays(lambda: (w * torch.tensor(2.0).expand(1000).log()).exp().sum(), [w])
    stored = [each.untyped_storage().nbytes() for each in step.program.graph.constants.values()]
    assert max(stored) <= 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_a_vector_are_right_in_every_layout(dtype, transposed):
    matrix = torch.randint(-9, 9, (20_000, 20)).to(dtype)  # Whole numbers add up exactly.
    matrix = matrix.T if transposed else matrix
    vector = torch.randint(-9, 9, matrix.shape[1:]).to(dtype)
    product = tuning.decompositions()[torch.ops.aten.mv.default](matrix, vector)
    assert torch.equal(product, (matrix * vector).sum(1))


def empty_strided_cpu(shape):
    allocated.append(shape)
    return torch.empty(shape, device="meta")


def call(args):
    small = empty_strided_cpu((10,))
    large = empty_strided_cpu((5000, 1000))
    beyond_the_limit = empty_strided_cpu((6000, 1000))
    result = empty_strided_cpu((3,))
    alias = result
    del small, large, beyond_the_limit
    return alias


def test_a_workspace_keeps_buffers_up_to_a_limit_and_never_a_result():
    lean = with_workspace(call)
    allocated.clear()
    assert lean([]) is not lean([])
    assert allocated == [(6000, 1000), (3,)] * 2
