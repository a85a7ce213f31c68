"""The compiler and its cache, in the states in which users' machines have them."""

import logging
import os
import stat
import subprocess
import sys

import pyro
import pytest

import pyro_devguide as dg
from pyro_devguide.capture.runtime import compiler, store
from tests.support.paths import Y, adam, normal_mean, point_guide


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/pyro_devguide/native-1"


@pytest.fixture
def builds(monkeypatch):
    sources, build = [], compiler.Compiler._build
    monkeypatch.setattr(
        compiler.Compiler, "_build", lambda *args: (sources.append(args[1]), build(*args))
    )
    return sources


def source(number):
    return f"int answer(void) {{ return {number}; }}"


def answer(number):
    return compiler.find().load(source(number)).answer()


def child(number):
    script = "import sys; from pyro_devguide.capture.runtime.native import compiler\n"
    script += "sys.stdin.read(); print(compiler.find().load(sys.argv[1]).answer())"
    command = [sys.executable, "-c", script, source(number)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def trained():
    pyro.clear_param_store()
    svi = dg.SVI(normal_mean, point_guide, adam(), dg.Trace_ELBO(), compile=True)
    for _ in range(150):
        svi.step(Y)
    assert pyro.param("point").item() == pytest.approx(7 / 4, abs=0.01)
    return svi


def test_entries_are_private_and_keyed_by_source_compiler_and_cpu(cache, builds):
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1] and len(builds) == 2
    usual = compiler.find()
    usual._replace(macros=usual.macros + "\n#define __ANOTHER_CPU__ 1").load(source(1))
    usual._replace(command=(*usual.command, "-O0")).load(source(1))
    assert len(builds) == 4
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (cache, cache.parent, *cache.iterdir())}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:5000], lambda old: old[::-1]])
def test_a_damaged_entry_is_built_again(cache, builds, damage):
    answer(3)
    (entry,) = cache.iterdir()
    content = entry.read_bytes()
    entry.unlink()  # This process has the old file mapped.
    entry.write_bytes(damage(content))
    assert answer(3) == 3 and len(builds) == 2
    assert answer(3) == 3 and len(builds) == 2


@pytest.mark.slow
def test_concurrent_writers(cache, builds):
    children = [child(4) for _ in range(2)]
    for each in children:
        each.stdin.close()
    assert answer(4) == 4
    for each in children:
        with each:
            assert each.stdout.read() == "4\n"
    builds.clear()
    assert answer(4) == 4 and not builds and all(p.suffix == ".so" for p in cache.iterdir())


def test_the_least_recently_used_entries_make_room(cache, builds, monkeypatch):
    answer(5)
    (first,) = cache.iterdir()
    monkeypatch.setattr(store, "LARGEST", int(2.5 * first.stat().st_size))
    answer(6)
    for entry in cache.iterdir():
        os.utime(entry, (0, 0))
    answer(5), answer(7)
    assert first.exists() and len(list(cache.iterdir())) == 2


def test_a_folder_that_others_can_write_to_is_not_used(cache, builds):
    answer(8)
    cache.parent.chmod(0o777)
    assert answer(8) == 8 and len(builds) == 2


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Permissions would not stop root.
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "native code" in trained().explain()


def test_a_cache_that_has_become_read_only(cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    answer(9)
    monkeypatch.setattr(store.files, "replacing", refuse)
    monkeypatch.setattr(store.os, "utime", refuse)
    assert [answer(9), answer(10)] == [9, 10]


def test_with_no_compiler_on_the_path_steps_are_replayed(monkeypatch, caplog):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with caplog.at_level(logging.WARNING, "pyro_devguide"):
        assert "replayed: no C compiler was found" in trained().explain()
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'error: licence expired' >&2; exit 1", "licence expired"),
        ("kill -9 $$", "exit status -9"),
        (
            'case "$*" in *" -E "*) exec cc "$@";; esac; echo "ld: error: no crti.o" >&2; exit 1',
            "crti",
        ),
        ("exit 0", "could not be written or loaded"),
    ],
)
def test_with_a_broken_compiler_steps_are_replayed(script, reason, tmp_path, monkeypatch):
    broken = tmp_path / "broken-cc"
    broken.write_text(f"#!/bin/sh\n{script}\n")
    broken.chmod(0o700)
    monkeypatch.setenv("CC", str(broken))
    explanation = trained().explain()
    assert "replayed" in explanation and reason in explanation
