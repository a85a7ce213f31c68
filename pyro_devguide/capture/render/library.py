"""Joins kernels into a C file, after the runtime and the vector functions that they need."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from pyro_devguide.capture.render.kernels import Function


def source(functions: Iterable[Function]) -> tuple[str, dict[str, str]]:
    """A whole C file, and the name that each function's text has there.

    Equal kernels share their code, so it does not grow with the length of a recurrence.
    """
    dialects = {function.text: function.dialect for function in functions}
    names = {text: f"dg_kernel_{i}" for i, text in enumerate(dialects)}
    vectors = {(32, c.lanes) for c in dialects.values() if c.lanes > 1}
    vectors |= {(64, c.lanes) for c in dialects.values() if c.lanes > 1 and c.width == 8}
    texts = [_read("runtime.c"), *(_read_for("linalg.h", bits) for bits in (32, 64))]
    texts += [_read_for("maths.h", *each) for each in sorted(vectors)]
    return "".join([*texts, *(text.replace("@", name) for text, name in names.items())]), names


def _read_for(name: str, bits: int, lanes: int = 1) -> str:
    """A header that is written for any precision and number of lanes."""
    suffix = f"x{lanes}" * (lanes > 1)
    macros = {"BITS": bits, "LANES": lanes, "real": f"f{bits}", "word": f"i{bits}"}
    macros |= {
        "reals": f"f{bits}{suffix}",
        "words": f"i{bits}{suffix}",
        "naturals": f"u{bits}{suffix}",
    }
    macros["F(name)"] = f"dg_##name##_f{bits}{suffix}"
    macros["EACH(f)"] = ", ".join(f"f({lane})" for lane in range(lanes))
    defined = "".join(f"#define {macro} {text}\n" for macro, text in macros.items())
    return defined + _read(name) + "".join(f"#undef {m.partition('(')[0]}\n" for m in macros)


@cache
def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
