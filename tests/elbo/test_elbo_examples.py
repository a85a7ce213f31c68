"""The two examples reach their known answers."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_mixture_finds_the_gentoos(no_compiler):
    assert runpy.run_path(str(EXAMPLES / "discrete_mixture.py"))["main"]() > 0.95


def test_cost_graph_finds_the_largest_cut():
    assert runpy.run_path(str(EXAMPLES / "max_cut.py"))["main"]() == 12
