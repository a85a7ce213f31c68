"""Nothing is lost: to a kill, a signal, a full disk, a second run or a changed input."""

import errno
import os
import re
import signal
import time

import pandas as pd
import pytest
import torch

from pyro_devguide.runner import folder

SHORT = "fit.steps=10"


@pytest.fixture
def finished(project):
    project.succeeds("run", SHORT)
    return project


def assert_same_numbers(project, output):
    for name in ("summary.csv", "losses.csv"):
        ours, theirs = (pd.read_csv(project.folder / run / name) for run in ("out", output))
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4)


def resumed_step(outcome):
    return int(re.match(r"resuming from step (\d+)\n", outcome.out)[1])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_numbers(project):
    settings = "fit={steps: 1500, batch_size: 16, checkpoint_every: 1}"
    with project.spawn(settings) as process:
        while not (project.out / folder.CHECKPOINT).exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another run is using" in project.refusal(settings, "--overwrite")
        finally:
            process.kill()
    assert 0 < resumed_step(project.succeeds("run", settings, "--resume")) < 1500
    project.succeeds("run", settings, "output=whole")
    assert_same_numbers(project, "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(project, monkeypatch, number):
    settings, saved, save = "fit={steps: 600, checkpoint_every: 1000}", [], folder.save_checkpoint

    def signal_after_the_first(path, checkpoint, **options):
        save(path, checkpoint, **options)
        saved.append(checkpoint["step"])
        if len(saved) == 1:
            signal.raise_signal(number)

    monkeypatch.setattr(folder, "save_checkpoint", signal_after_the_first)
    handler = signal.getsignal(number)
    outcome = project.main("run", project.config, settings)
    assert outcome.status == 128 + number
    assert signal.getsignal(number) is handler
    first, last = saved
    assert f"stopped at step {last} and saved" in outcome.err
    assert first < last == resumed_step(project.succeeds("run", settings, "--resume"))
    project.succeeds("run", settings, "output=whole")
    assert_same_numbers(project, "whole")


@pytest.mark.slow
def test_a_full_disk_at_any_write_loses_nothing(project, monkeypatch):
    """Each sitting gets one file further than the last, as if it had been killed there."""
    project.succeeds("run", SHORT, "output=whole")
    room = 0

    def fsync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for allowed in range(20):
        room = allowed
        outcome = project.main("run", project.config, SHORT, "--resume")
        if outcome.status == 0:
            break
        assert "No space left on device" in outcome.err
        assert not list(project.out.glob("*.partial"))
        assert folder.diagnostics(project.out) is None
    assert allowed >= 7
    assert_same_numbers(project, "whole")
    room = 0
    assert "No space left" in project.refusal(SHORT, "--overwrite")


def test_results_are_replaced_only_when_asked(finished):
    assert "--overwrite" in finished.refusal(SHORT)
    assert "unknown name" in finished.refusal("guide=Nothing", "--overwrite")
    notes, before = finished.write("out/notes.txt", "mine"), finished.summary()
    finished.succeeds("run", SHORT, "seed=1", "--overwrite")
    assert not finished.summary().equals(before)
    assert notes.read_text() == "mine"
    (finished.out / folder.CHECKPOINT).unlink()
    assert "already holds" in finished.refusal(SHORT, "--resume")


def test_a_finished_run_can_go_on_after_its_folder_has_moved(finished):
    finished.out.rename(finished.folder / "moved")
    outcome = finished.succeeds("run", "fit.steps=30", "output=moved", "--resume")
    assert resumed_step(outcome) == 10
    assert len(pd.read_csv(finished.folder / "moved/losses.csv")) == 30


def test_a_changed_run_is_not_resumed(finished):
    assert "seed changed" in finished.refusal(SHORT, "seed=1", "--resume")
    assert "guide changed" in finished.refusal(SHORT, "guide=AutoNormal", "--resume")
    table, model = (finished.folder / name for name in ("rows.csv", "models.py"))
    finished.write("other.csv", table.read_text().replace("-2.0,", "-2.1,"))
    assert "the data changed" in finished.refusal(SHORT, "data.file=other.csv", "--resume")
    model.write_text(model.read_text().replace("10.0", "20.0"))
    assert "the model's file changed" in finished.refusal(SHORT, "--resume")
    (finished.out / folder.DIAGNOSTICS).unlink()
    assert "Continuing with the new code" in finished.succeeds("run", SHORT, "--resume").err


def test_a_damaged_checkpoint_is_refused_and_runs_no_code(finished):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(finished.folder / "ran"),)

    path = finished.out / folder.CHECKPOINT
    whole, checkpoint = path.read_bytes(), torch.load(path, weights_only=True)
    for content in (b"", whole[:-100], whole.replace(b"float32", b"float33")):
        path.write_bytes(content)
        assert "is damaged" in finished.refusal(SHORT, "--resume")
    for stored, expected in [
        ({"weights": torch.ones(2)}, "is damaged"),
        (checkpoint | {"fit": MakesAFolder()}, "is damaged"),
        (checkpoint | {"format": 2}, "has format 2"),
    ]:
        torch.save(stored, path)
        assert expected in finished.refusal(SHORT, "--resume")
    assert not (finished.folder / "ran").exists()
