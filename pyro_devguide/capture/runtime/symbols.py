"""Finds C functions in torch's own libraries, so that our C can call them with no header."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def torch_function(name: str) -> int | None:
    """The address of a function in ``libtorch_cpu`` or a library that it uses, or None."""
    folder = Path(torch.__file__).with_name("lib")
    for path in (*folder.glob("libtorch_cpu.*"), *folder.glob("torch_cpu.dll")):
        if function := getattr(ctypes.CDLL(str(path)), name, None):
            return address(function)
    return None


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
