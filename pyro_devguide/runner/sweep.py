"""Sweeps: every combination of some values, each as an ordinary run in its own process."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from pyro_devguide.fitting.comparison import ranked
from pyro_devguide.fitting.validation.loo import Loo
from pyro_devguide.runner import folder, record, safe_yaml
from pyro_devguide.runner.checks import stored_estimate
from pyro_devguide.runner.commands import print_table
from pyro_devguide.runner.config import read_settings, validate, with_value
from pyro_devguide.runner.messages import RunError
from pyro_devguide.runner.report import sweep_report
from pyro_devguide.runner.results import csv_text
from pyro_devguide.runner.schema import Config
from pyro_devguide.runner.signals import Stopped, on_stop_signal

MAX_RUNS = 1000
TABLE = "sweep.csv"
PAGE = "sweep.html"
LOG = "log.txt"
REQUEST = "requested.yaml"


class GridPoint(NamedTuple):
    """One combination, and the config that runs it."""

    name: str
    values: dict[str, Any]
    config: Config


def expand(path: Path, overrides: Sequence[str]) -> list[GridPoint]:
    """Every combination of a config's sweep, validated."""
    settings = read_settings(path, overrides)
    base = validate(settings, path)
    if reserved := [key for key in base.sweep if key.split(".")[0] in ("output", "sweep")]:
        raise RunError(f"sweep: {reserved[0]} cannot be swept. Each run gets a folder in output.")
    if (count := math.prod(map(len, base.sweep.values()))) > MAX_RUNS:
        raise RunError(f"sweep: {count:,} combinations are more than the limit of {MAX_RUNS:,}.")
    trials = {}
    for combination in product(*base.sweep.values()):
        values = dict(zip(base.sweep, combination, strict=True))
        name = _folder_name(values)
        trial = settings | {"sweep": {}, "output": base.folder / name}
        # A section is replaced before the keys inside it are set.
        for key in sorted(values, key=lambda key: key.count(".")):
            trial = with_value(trial, key, values[key])
        try:
            trials[name] = GridPoint(name, values, validate(trial, path))
        except RunError as error:
            raise RunError(f"in the sweep's run {name}: {error}") from error
    return list(trials.values())


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _folder_name(values: dict[str, Any]) -> str:
    """Readable where possible. It does not depend on the other runs, so a sweep can grow."""
    name = ",".join(f"{key}={_text(value)}" for key, value in values.items())
    safe = re.sub(r"[^\w=,.+-]+", "_", name, flags=re.ASCII)[:100].rstrip("._")
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def run_sweep(path: Path, trials: list[GridPoint], jobs: int, overwrite: bool) -> None:
    """Run the trials that have not finished, then compare them all."""
    with folder.locked(path):
        pending = [trial for trial in trials if overwrite or not record.is_finished(trial.config)]
        if skipped := len(trials) - len(pending):
            print(f"skipping {skipped} finished of {len(trials)} runs", flush=True)
        failed = _run_all(pending, jobs, "--overwrite" if overwrite else "--resume")
        table = pd.DataFrame([_row(trial, trial.name in failed) for trial in trials])
        table = table.join(_compared([t for t in trials if t.name not in failed]), on="run")
        folder.write(path / TABLE, csv_text(table))
        folder.write(path / PAGE, sweep_report(path.name, table))
    print_table(table.drop(columns="run"), len(table))
    print(f"\nReport: {path / PAGE}", flush=True)
    if failed:
        reasons = "".join(f"\n{name}: {reason}" for name, reason in failed.items())
        raise RunError(f"{len(failed)} of {len(trials)} runs failed; each has a {LOG}.{reasons}")


def _compared(trials: list[GridPoint]) -> pd.DataFrame:
    """Leave-one-out estimates. Differences are from the best of the runs on the same data."""
    by_data: dict[tuple[str, int], dict[str, Loo]] = {}
    for trial in trials:
        if stored := stored_estimate(trial.config.folder):
            observed, loo = stored
            by_data.setdefault((observed, len(loo.pointwise)), {})[trial.name] = loo
    tables = [ranked(each) for each in by_data.values()] or [pd.DataFrame()]
    return pd.concat(tables).reindex(columns=["elpd", "se", "difference", "difference_se"])


def _row(trial: GridPoint, failed: bool) -> dict[str, Any]:
    diagnostics = {} if failed else folder.diagnostics(trial.config.folder) or {}
    values = {k: v if isinstance(v, int | float) else _text(v) for k, v in trial.values.items()}
    measures = ("elbo", "pareto_k", "seconds", "converged", "reliable")
    # `elbo` is also a key that can be swept.
    values = {f"{key}.name" if key in measures else key: value for key, value in values.items()}
    status = "failed" if failed else "finished"
    return {"run": trial.name, **values, "status": status} | {
        m: diagnostics.get(m) for m in measures
    }


def _run_all(trials: list[GridPoint], jobs: int, mode: str) -> dict[str, str]:
    """Keep ``jobs`` processes busy. Returns the reason for each failure."""
    queue, jobs = deque(trials), min(jobs, len(trials))
    running: dict[int, tuple[GridPoint, subprocess.Popen[bytes]]] = {}
    failed: dict[str, str] = {}
    signals: list[int] = []
    with on_stop_signal(signals.append):
        try:
            while (queue or running) and not signals:
                for slot in range(jobs):
                    if slot not in running and queue:
                        trial = queue.popleft()
                        running[slot] = trial, _start(trial, slot, jobs, mode)
                time.sleep(0.05)
                for slot, (trial, process) in list(running.items()):
                    if (status := process.poll()) is not None:
                        del running[slot]
                        if status:
                            failed[trial.name] = _reason(trial, status)
                        print(f"{'failed' if status else 'finished'}: {trial.name}", flush=True)
        finally:
            for _, process in running.values():
                process.terminate()  # It saves first.
            for _, process in running.values():
                process.wait()
    if signals:
        raise Stopped(signals[0], "stopped. To continue, repeat the command without --overwrite.")
    return failed


def device_for(requested: str, slot: int, gpus: int) -> str:
    """Give the slots the GPUs in turn, unless the config names one device."""
    return f"cuda:{slot % gpus}" if gpus and requested in ("auto", "cuda") else requested


def _start(trial: GridPoint, slot: int, jobs: int, mode: str) -> subprocess.Popen[bytes]:
    path = trial.config.folder
    device = device_for(trial.config.device, slot, torch.cuda.device_count())
    path.mkdir(exist_ok=True)
    folder.write(path / REQUEST, safe_yaml.dump(trial.config.resolved() | {"device": device}))
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}
    command = [sys.executable, "-m", "pyro_devguide", "run", str(path / REQUEST), mode]
    with (path / LOG).open("ab") as log:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | threads
        )


def _reason(trial: GridPoint, status: int) -> str:
    log = (trial.config.folder / LOG).read_text(errors="replace")
    errors = re.findall(r"(?m)^error: (.*)", log)
    return errors[-1] if errors and status == 1 else f"the process ended with status {status}"
