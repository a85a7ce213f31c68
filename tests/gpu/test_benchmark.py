"""``python -m benchmarks.gpu``, with stand-ins for its commands."""

import math

import pyro
import pytest
import torch
from pyro import poutine

from benchmarks import contestant, gpu, gpu_chains, placed_workloads, speed, workloads


def test_the_page_is_written_as_it_goes_and_notes_each_failure(tmp_path):
    page = tmp_path / "new" / "gpu.md"
    # Its child holds the pipe open, as a contestant would.
    hangs = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'while 1: pass'])"
    todo = [
        gpu.Section("Crashes", ["-c", "print('| a | 1 |'); 1 / 0"], 20),
        gpu.Section("Hangs", ["-c", hangs], 1),
        gpu.Section(
            "Reads", ["-c", f"print(open({str(page)!r}).read().count('| a | 1 |\\n'))"], 60
        ),
    ]
    assert gpu.write_page(page, "A card.", todo, seconds=40) == ["Crashes", "Hangs"]
    head, crashes, hung, reads, outcome = page.read_text().split("\n## ")
    assert "A card." in head and "Stopped at its time limit" in hung
    assert "Exit status 1" in crashes and "    ZeroDivisionError" in crashes
    assert "Exit status 0" in reads and reads.endswith("    1\n")
    assert "Crashes, Hangs." in outcome


@pytest.mark.parametrize("name", [name for name, *_ in speed.GPU_TARGETS])
def test_the_peers_models_are_ours_with_their_tensors_placed(name, sim):
    model, args = getattr(workloads, name)(*[3] * (name == "wide"))
    trace = poutine.trace(model).get_trace(*args)
    args = [each.to(sim) for each in args]
    values = {key: trace.nodes[key]["value"].to(sim) for key in trace.stochastic_nodes}
    twin = poutine.trace(pyro.condition(getattr(placed_workloads, name)(*args), values))
    assert twin.get_trace(*args).log_prob_sum().item() == pytest.approx(trace.log_prob_sum().item())


@pytest.mark.parametrize(
    ("library", "path"), [("stock", "eager"), ("ours", "replayed, in a CUDA graph")]
)
def test_a_contestant_says_where_it_ran_and_sets_no_default(library, path, sim, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(contestant, "median_seconds", lambda step: torch.empty(0).device)
    found = contestant.main(library, "eight_schools", "0", "AutoDiagonalNormal", "sim:0")
    assert found["ran_on"] == f"sim:0, {path}" and found["step"].type == "cpu"


def test_a_failed_contestant_misses_its_target_and_the_rest_go_on(monkeypatch):
    def run(device, library, workload, size):
        if (library, workload) == ("ours", "logistic"):
            raise speed.Failed("out of memory")
        return {"step": 1.0 if library == "stock" else 1e-4, "ran_on": device}

    monkeypatch.setattr(speed, "run", run)
    targets = [figure for figure in speed.on_a_gpu("cuda") if figure.at_least]
    assert [figure.missed for figure in targets] == [False, True, False]
    assert math.isnan(targets[1].value) and "ms on cuda" in targets[2].name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_chains_benchmark_runs_on_a_device(sim, no_inductor):
    found = list(gpu_chains.figures("sim:0", rows=50, draws=20))
    assert len(found) == 3 and all(figure.value > 0 for figure in found)
