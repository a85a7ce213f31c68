"""The command line on two ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pandas as pd
import pytest

from pyro_devguide.runner import folder
from pyro_devguide.runner.cli import main
from tests.support.project import ROOT, Project, X, Y
from tests.support.ranks import ENVIRONMENT, PATIENCE, free_port, rank, torchrun

ENDLESS = ("fit.steps=1000000", "fit.checkpoint_every=50")


@pytest.fixture
def project(tmp_path, capsys):
    return Project(tmp_path, capsys)


def assert_exact_posterior(project):
    precision = 1 / 100 + X @ X
    slope = project.summary().loc["slope"]
    assert slope["mean"] == pytest.approx(X @ Y / precision, abs=0.1 * precision**-0.5)
    assert slope["sd"] == pytest.approx(precision**-0.5, rel=0.1)


@contextmanager
def two_nodes(project, *words):
    """Ranks with no launcher above them, so that each must notice the other's end for itself."""
    shared = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT), "WORLD_SIZE": "2"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "pyro_devguide", "run", str(project.config), *ENDLESS, *words]
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": index}, stderr=subprocess.PIPE, text=True)
        for index in "01"
    ]
    try:
        deadline = time.monotonic() + PATIENCE
        while not (project.out / folder.RESOLVED).exists():
            assert time.monotonic() < deadline and all(p.poll() is None for p in processes)
            time.sleep(0.05)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_on_two_ranks(*words):
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        torchrun(*words), env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def command_line(config, *words):
    """The second rank is given a folder of its own, as if it were on another machine."""
    elsewhere = [f"output={config.parent / 'elsewhere'}"] * rank()
    return main(["run", str(config), *words, *elsewhere])


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_which_then_resumes(project, ranks):
    with two_nodes(project) as (first, second):
        second.kill()
        assert first.wait(20) == 1
        message = first.stderr.read()
    assert "lost contact" in message and "--resume" in message and "Traceback" not in message
    checkpoint = folder.load_checkpoint(project.out)
    steps = checkpoint["step"] + 200

    assert ranks(command_line, project.config, f"fit.steps={steps}", "--resume") == [0, 0]
    assert json.loads((project.out / folder.DIAGNOSTICS).read_text())["steps"] == steps
    losses = pd.read_csv(project.out / folder.LOSSES)["loss"].tolist()
    assert losses[: checkpoint["step"]] == pytest.approx(checkpoint["fit"]["losses"].tolist())
    assert_exact_posterior(project)
    assert not (project.folder / "elsewhere").exists()


def test_a_refusal_on_the_first_rank_ends_both(project, ranks):
    project.out.mkdir()
    (project.out / folder.SUMMARY).write_text("earlier results")
    assert ranks(command_line, project.config) == [1, 1]
    assert ranks(command_line, project.config, "--overwrite", "data.plate=null") == [1, 1]
    assert (project.out / folder.SUMMARY).read_text() == "earlier results"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_no_thread_of_the_group_outlives_python(tmp_path):
    """Such a thread aborts the process if it asks for the GIL."""
    (tmp_path / "script.py").write_text("""
import atexit, pathlib
names = lambda: "".join(f.read_text() for f in pathlib.Path("/proc/self/task").glob("*/comm"))
atexit.register(lambda: print(f"after:{'gloo' in names()}"))
from pyro_devguide.parallel import Team
Team.join().gather(None)
import torch._inductor.compile_fx
print(f"before:{'gloo' in names()}")
""")
    said = run_on_two_ranks(str(tmp_path / "script.py"))
    assert said.count("before:True") == said.count("after:False") == 2


def test_a_sweep_is_not_run_once_by_each_rank(project, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--jobs" in project.refusal("sweep={seed: [0, 1]}")


@pytest.mark.slow
def test_a_frozen_rank_ends_the_run_within_the_timeout(project):
    with two_nodes(project, "--rank-timeout=15") as (first, second):
        second.send_signal(signal.SIGSTOP)
        assert first.wait(25) == 1, first.stderr.read()


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_both_and_one_process_can_go_on(project, no_compiler):
    with two_nodes(project) as processes:
        processes[1].terminate()
        assert [process.wait(20) for process in processes] == [128 + signal.SIGTERM] * 2
        step = folder.load_checkpoint(project.out)["step"]
        assert f"stopped at step {step} and saved" in processes[0].stderr.read()
    project.succeeds("run", "--resume")
    assert_exact_posterior(project)


@pytest.mark.slow
def test_torchrun(project):
    said = run_on_two_ranks("-m", "pyro_devguide", "run", str(project.config), "--resume")
    assert said.count("Report:") == 1
    assert_exact_posterior(project)
