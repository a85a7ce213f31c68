import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_devguide.capture.ir import windows

CPU = torch.device("cpu")


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=3)))
    strides = tuple(draw(st.sampled_from([0, 1, 2, 3, 4, 8, 12])) if n > 1 else 0 for n in shape)
    offsets = draw(st.lists(st.integers(0, 12), min_size=1, max_size=4))
    reach = max(offsets) + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) + 1
    width = draw(st.integers(1, 4))
    source = (-(-reach // width) + draw(st.integers(0, 2)), width)
    return torch.arange(math.prod(source)).view(source), shape, strides, offsets


@settings(max_examples=400)
@given(layouts())
def test_windows_equal_as_strided(layout):
    source, shape, strides, offsets = layout
    expected = torch.stack([source.as_strided(shape, strides, offset) for offset in offsets])
    one = windows.view(tuple(source.shape), CPU, shape, strides, offsets[0])
    several = windows.rows(tuple(source.shape), CPU, shape, strides, offsets)
    assert torch.equal(one(source), expected[0])
    assert torch.equal(several(source), expected)


def test_evenly_spaced_rows_are_a_view():
    source = torch.zeros(2001)
    rows = windows.rows((2001,), CPU, (), (), range(1, 2001, 2))(source)
    assert rows.shape == (1000,) and rows._base is source
