import numpy as np
import pytest
from arviz_stats.base import array_stats

from pyro_devguide.mcmc.mixing import Mixing


@pytest.mark.parametrize("length", [9, 100, 601])
def test_the_figures_are_those_of_arviz(length):
    noise = np.random.default_rng(length).normal(size=(4, length, 6))
    memory, draws = np.array([0, 0.5, 0.97, -0.6, 0.3, 0.8]), noise.copy()
    for i in range(1, length):
        draws[:, i] += memory * draws[:, i - 1]
    draws[..., 4] = draws[..., 4].round()  # Ties.
    draws[0, :, 5] += 3  # A chain that is elsewhere.
    found, axes = Mixing.of(draws), {"chain_axis": 0, "draw_axis": 1}
    tails = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    np.testing.assert_allclose(found.ess_bulk, array_stats.ess(draws, method="bulk", **axes))
    np.testing.assert_allclose(found.ess_tail, tails)
    np.testing.assert_allclose(found.r_hat, array_stats.rhat(draws, **axes))
