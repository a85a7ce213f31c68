"""What keeps a step on many rows from reading or allocating more than it must."""

import torch

from tests.support.graphs import assert_replays


def test_a_function_of_expanded_numbers_is_stored_as_one_number():
    w = torch.randn(1000, requires_grad=True)
    step = assert_replays(lambda: (w * torch.tensor(2.0).expand(1000).log()).exp().sum(), [w])
    constants = [w.value.constant for node in step.program.tape.nodes for w in node.operands]
    stored = [each.untyped_storage().nbytes() for each in constants if each is not None]
    assert max(stored) <= 8
