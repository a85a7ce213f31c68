"""Options, markers and the ``device`` fixture that every contract test shares."""

import signal

import pyro
import pytest
import torch
import torch._inductor.config  # It reads CXX once, which must come before any test replaces it.
from hypothesis import HealthCheck, settings

from tests.support import simdevice

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_CUDA = torch.cuda.is_available()
# The simulated device takes the process's one accelerator slot, before any backward pass.
if not HAS_CUDA:
    simdevice.install()


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail cuda tests without a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: pass --slow to run it")
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        reason = "no CUDA device: torch.cuda.is_available() is False"
        if item.config.getoption("--require-cuda"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def fresh_pyro_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with pyro.validation_enabled(True):
        yield


@pytest.fixture
def no_compiler(monkeypatch):
    """Captured steps are replayed, which spares the seconds that each compile takes."""
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.fixture
def sim():
    """The first of two simulated accelerators."""
    if HAS_CUDA:
        pytest.skip("the simulated device cannot share a process with CUDA")
    return torch.device("sim:0")


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    """The CPU, a simulated accelerator and a real GPU in turn."""
    if request.param == "sim":
        return request.getfixturevalue("sim")
    return torch.device(request.param)
