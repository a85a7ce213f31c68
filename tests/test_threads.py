"""Results and densities serve several threads and processes."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pyro_devguide as dg
from tests.support.paths import Y, normal_mean
from tests.support.posteriors import quiet_fit


@pytest.mark.usefixtures("no_compiler")
def test_threads_get_from_each_result_what_one_thread_would():
    fits = [quiet_fit(normal_mean, y, steps=0) for y in (Y, -Y)]
    expected = [each.predictive(50, seed=1) for each in fits]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda each: each.predictive(50, seed=1), copy.deepcopy(fits) * 8)
        torch.testing.assert_close(list(found), expected * 8)


def test_a_density_is_shared_by_threads_and_can_be_pickled():
    density, points = dg.LogDensity(normal_mean, Y), torch.randn(600, 1)
    with ThreadPoolExecutor(4) as pool:
        slopes = [slope for _, slope in pool.map(density.value_and_grad, points)]
    torch.testing.assert_close(torch.stack(slopes), 7 - 4 * points)
    for twin in (copy.deepcopy(density), pickle.loads(pickle.dumps(density))):
        torch.testing.assert_close(twin.value_and_grad(points)[1], 7 - 4 * points)


FORK = """
import multiprocessing, torch, pyro_devguide as dg
from tests.support.paths import normal_mean

def work(size):
    density = dg.LogDensity(normal_mean, torch.ones(size))
    slopes = density.value_and_grad(torch.zeros(64, 1))[1]
    return round(float(slopes.mean())), torch.get_num_threads()

torch.set_num_threads(2)
work(5000)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply_async(work, (6000,)).get(60))
"""


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="only Linux forks safely")
def test_a_forked_child_can_use_threads_after_its_parent_has():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", FORK], env=environment, capture_output=True)
    assert done.stdout.split() == [b"6000", b"2"], done.stderr
