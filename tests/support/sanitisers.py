"""Runs a script with all generated C built under one of gcc's sanitisers."""

import os
import subprocess
import sys

import pytest


def run_sanitised(kind, library, script, root):
    asked = subprocess.run(["gcc", f"-print-file-name={library}"], capture_output=True, text=True)
    if not os.path.isabs(runtime := asked.stdout.strip()):
        pytest.skip(f"gcc has no {library}")
    settings = {"CC": f"gcc -fsanitize={kind}", "LD_PRELOAD": f"{runtime} libstdc++.so.6"}
    settings |= {"ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "1"}
    settings["TSAN_OPTIONS"] = "ignore_noninstrumented_modules=1"
    return subprocess.run(
        ["setarch", "-R", sys.executable, "-W", "ignore", "-c", script],
        env=os.environ | settings,
        cwd=root,
        capture_output=True,
        text=True,
    )
