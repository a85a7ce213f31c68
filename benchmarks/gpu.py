"""Runs the ``cuda`` tests and the benchmarks on a GPU, and writes a page for the docs.

It ends within ten minutes. What fails or runs out of time is noted, and the rest goes on.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 570
PACKAGES = ("torch", "triton", "pyro-ppl", "pyro-devguide", "numpyro", "jax")
QUOTED_LINES = 30


class Section(NamedTuple):
    """``share`` weighs its claim on the time that is left when it starts."""

    title: str
    command: Sequence[str]  # Arguments for Python.
    share: float


def sections() -> list[Section]:
    found = [
        Section("Steps", ["-m", "benchmarks.speed", "--device", "cuda"], 6),
        Section("Tests", ["-m", "pytest", "-q", "--tb=line", "-m", "cuda", "--require-cuda"], 4),
        Section("Chains", ["-m", "benchmarks.gpu_chains"], 2),
        Section("`cdist`", ["-m", "benchmarks.cdist", "--device", "cuda"], 1),
    ]
    two_ranks = Section("Two ranks", ["-m", "benchmarks.parallel", "--device", "cuda"], 1)
    return found + [two_ranks] * (torch.cuda.device_count() > 1)


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def machine() -> str:
    card = torch.cuda.get_device_properties(0)
    return (
        f"{torch.cuda.device_count()} x {card.name} ({card.total_memory / 2**30:.0f} GiB), "
        f"CUDA {torch.version.cuda}, Python {platform.python_version()}, "
        f"{', '.join(map(version, PACKAGES))}."
    )


def kill(process: subprocess.Popen) -> None:
    """End it, and the contestants that it has started."""
    if os.name == "nt":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run(command: Sequence[str], seconds: float, write: Callable[[str], None]) -> bool:
    """Write the rows of its tables as they come, and then how it ended. True if that was well."""
    text, start = [], time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            [sys.executable, "-u", *command],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=errors,
            errors="replace",
            start_new_session=True,
        ) as process,
    ):
        timer = threading.Timer(seconds, kill, [process])
        timer.start()
        try:
            for line in process.stdout:
                (write if line.startswith("|") else text.append)(line)
            status = process.wait()
        finally:
            timer.cancel()
            if process.poll() is None:
                kill(process)
        errors.seek(0)
        quoted = [*text, *errors][-QUOTED_LINES:] if status else text[-1:]
    took = time.monotonic() - start
    ending = "Stopped at its time limit" if status and took >= seconds else f"Exit status {status}"
    write(f"\n{ending}, after {took:.0f} s.\n")
    if quoted:
        write("\n" + "".join(f"    {line.rstrip()}\n" for line in quoted))
    return not status


def write_page(output: Path, header: str, todo: Sequence[Section], seconds: float) -> list[str]:
    """Returns the titles of the sections that failed."""
    deadline, failed = time.monotonic() + seconds, []
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as page:

        def write(text: str) -> None:
            for stream in (page, sys.stdout):
                print(text, end="", file=stream, flush=True)

        write(f"# On a GPU\n\n{header}\n")
        for place, (title, command, share) in enumerate(todo):
            write(f"\n## {title}\n\n`python {' '.join(command)}`\n\n")
            limit = (deadline - time.monotonic()) * share / sum(s.share for s in todo[place:])
            if not run(command, limit, write):
                failed.append(title)
        verdict = f"Failed, stopped or missed a target: {', '.join(failed)}."
        write(f"\n## Outcome\n\n{verdict if failed else 'All passed.'}\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/benchmarks/gpu.md")
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        raise SystemExit(
            f"No CUDA device: torch {torch.__version__} sees none. Run this on a machine with an "
            "NVIDIA GPU and a CUDA build of torch."
        )
    raise SystemExit(bool(write_page(output, machine(), sections(), SECONDS)))


if __name__ == "__main__":
    main()
