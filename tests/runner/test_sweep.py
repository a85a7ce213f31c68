"""Sweeps: the grid, its processes and the comparison."""

import json
import signal

import pandas as pd
import pytest

from pyro_devguide.runner import record, sweep
from tests.support.project import ROOT


def test_a_failure_stops_no_other_run_and_a_repeat_skips_the_finished(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = "run", project.config, "fit.steps=10", "--jobs=2"
    outcome = project.main(*command, "sweep.guide=[AutoNothing, AutoNormal]")
    assert outcome.status == 1
    assert "1 of 2 runs failed" in outcome.err
    assert "unknown name 'AutoNothing'" in outcome.err
    table = pd.read_csv(project.out / "sweep.csv", index_col="guide")
    assert table["status"].to_dict() == {"AutoNothing": "failed", "AutoNormal": "finished"}
    result = project.out / "guide=AutoNormal/diagnostics.json"
    for measure in ("elbo", "pareto_k", "seconds"):
        expected = json.loads(result.read_text())[measure]
        assert table.loc["AutoNormal", measure] == pytest.approx(expected)
    assert "<img" in (project.out / "sweep.html").read_text(encoding="utf-8")

    written = result.stat().st_mtime_ns
    again = project.main(*command, "sweep.guide=[AutoNormal]")
    assert (again.status, result.stat().st_mtime_ns) == (0, written)
    assert "skipping 1 finished" in again.out

    def is_finished(steps):
        (trial,) = sweep.expand(project.config, [f"fit.steps={steps}", "sweep.guide=[AutoNormal]"])
        return record.is_finished(trial.config)

    assert is_finished(10)
    assert not is_finished(20)
    project.write("rows.csv", "x,y\n1,2\n")
    assert not is_finished(10)


def test_a_signal_stops_the_jobs_and_starts_no_more(project, monkeypatch):
    started, start = [], sweep._start

    def start_then_signal(*arguments):
        started.append(start(*arguments))
        signal.raise_signal(signal.SIGTERM)
        return started[-1]

    monkeypatch.setattr(sweep, "_start", start_then_signal)
    outcome = project.main("run", project.config, "sweep.seed=[0, 1, 2]")
    assert outcome.status == 128 + signal.SIGTERM
    assert [process.returncode for process in started] == [-signal.SIGTERM]


def test_every_combination_gets_a_folder_of_its_own(project):
    grid = "sweep={guide.rank: [1, 2], guide: [AutoNormal], data.file: [../a.csv, .._a.csv]}"
    configs = [trial.config for trial in sweep.expand(project.config, [grid])]
    assert [config.guide.options["rank"] for config in configs] == [1, 1, 2, 2]
    assert len({config.folder for config in configs}) == 4
    assert {config.folder.parent for config in configs} == {project.out}


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ("{sed: [1]}", "Did you mean 'seed'"),
        ("{seed: [0, x]}", "run seed=x"),
        ("{seed: 1}", "valid list"),
        ("{seed: []}", "at least 1 item"),
        ("{output: [a]}", "cannot be swept"),
        (str({key: list(range(2, 50)) for key in ("seed", "draws")}), "limit of 1,000"),
    ],
    ids=range(6),
)
def test_a_bad_sweep_is_refused_before_any_run(project, grid, expected):
    assert expected in project.refusal(f"sweep={grid}")
    assert not project.out.exists()


def test_jobs_take_the_gpus_in_turn():
    assert [sweep.device_for("auto", slot, 2) for slot in range(3)] == [
        "cuda:0",
        "cuda:1",
        "cuda:0",
    ]
    assert sweep.device_for("cpu", 1, 2) == "cpu"
    assert sweep.device_for("auto", 1, 0) == "auto"
