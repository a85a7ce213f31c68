"""A function at many points gives the same results mapped and in native code."""

import pytest
import torch

from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.transforms import Map


@pytest.mark.parametrize("calls_to_come", [0, 10_000])
def test_compiling_follows_the_calls_to_come_and_later_calls_read_new_data(calls_to_come):
    scale = torch.tensor(2.0)

    def function(point, data):
        return [(scale * (data - point[0]).square()).sum(), point.exp()]

    points = torch.randn(7, 3)
    mapped = Map(CapturedFunction.record(function, points[0], torch.randn(5)))
    for announced in (calls_to_come, 0):
        data = torch.randn(5)
        found, valid = mapped(points, [data], announced)
        expected = torch.vmap(function, (0, None))(points, data)
        torch.testing.assert_close(list(found), expected)
        assert valid.all() and mapped.can_be_called == bool(calls_to_come)
        scale += 1
