"""Runs the ``cuda`` tests and the benchmarks on a GPU, and writes a page for the docs."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch


def commands():
    yield "Tests", ["pytest", "-q", "-m", "cuda", "--require-cuda", "--slow"]
    yield "Steps", ["benchmarks.speed", "--device", "cuda"]
    yield "`cdist`", ["benchmarks.cdist", "--device", "cuda"]
    if torch.cuda.device_count() > 1:
        yield "Two ranks", ["benchmarks.parallel", "--device", "cuda"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/benchmarks/gpu.md"))
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        raise SystemExit(
            f"No CUDA device: torch {torch.__version__} sees none. Run this on a machine with an "
            "NVIDIA GPU and a CUDA build of torch."
        )
    page = [f"# On a GPU\n\n{torch.cuda.get_device_name()}, torch {torch.__version__}."]
    failed = []
    for title, command in commands():
        done = subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True)
        print(done.stdout, flush=True)
        lines = done.stdout.strip().splitlines()
        body = "\n".join([line for line in lines if line.startswith("|")] or lines[-1:])
        page.append(f"## {title}\n\n`python -m {' '.join(command)}`\n\n{body}")
        output.write_text("\n\n".join(page) + "\n")
        failed += [title] * bool(done.returncode)
    raise SystemExit(f"Failed or missed a target: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
