"""Options, markers and the ``device`` fixture that every contract test shares."""

import gc
import os
import re
import signal

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

from pyro_devguide.capture.runtime import inductor
from tests.support import simdevice

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# Our own bugs must fail a test, not send it down a slower path. Child processes inherit this.
os.environ["PYRO_DEVGUIDE_STRICT"] = "1"

# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

RUNNER_ONLY = re.compile(
    "No module named '(pandas|xarray|h5netcdf|h5py|matplotlib|pydantic|yaml"
    "|pyarrow|openpyxl|lightning)'"
)
HAS_CUDA = torch.cuda.is_available()
# The simulated device takes the process's one accelerator slot, before any backward pass.
if not HAS_CUDA:
    simdevice.install()


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail cuda tests without a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """``-m cuda`` also runs on a machine that has torch and Pyro, but not what the runner needs."""
    report = yield
    may_skip = report.failed and collector.config.option.markexpr == "cuda"
    if may_skip and (missing := RUNNER_ONLY.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


def pytest_collection_finish():
    gc.freeze()  # Collections would otherwise walk all of torch and every test, again and again.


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
    simdevice.reset()
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with pyro.validation_enabled(True):
        yield


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Compiled code is kept out of the user's cache, and shared between workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        yield


@pytest.fixture
def no_compiler(monkeypatch):
    """Captured steps are replayed."""
    monkeypatch.setenv("CC", "no-such-compiler")


@pytest.fixture
def no_inductor(monkeypatch):
    """On a GPU, captured steps stay with a CUDA graph of the replay."""
    monkeypatch.setattr(inductor, "_has_triton", lambda: False)


@pytest.fixture
def lenient(monkeypatch):
    """Unexpected errors lead to a slower path, as they do for users."""
    monkeypatch.delenv("PYRO_DEVGUIDE_STRICT")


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


@pytest.fixture(params=["sim", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def gpu(request):
    """A simulated accelerator and a real GPU in turn."""
    return request.getfixturevalue("sim") if request.param == "sim" else torch.device(request.param)
