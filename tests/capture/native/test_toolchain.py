"""The compiler and its cache, in the states in which users' machines have them."""

import ctypes
import logging
import os
import shutil
import stat
import subprocess
import sys
import types
from pathlib import Path

import pyro
import pytest

import pyro_devguide as dg
from pyro_devguide.capture.runtime import compiler, store
from pyro_devguide.capture.runtime.base import Unavailable
from tests.support.paths import Y, adam, normal_mean, point_guide

pytestmark = pytest.mark.skipif(os.name == "nt", reason="its stand-ins are shell scripts")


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
    script = "import sys; from pyro_devguide.capture.runtime import compiler\n"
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
    usual._replace(flags=(*usual.flags, "-O0")).load(source(1))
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
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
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


def script(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\necho asked >> {folder}/{name}.log\n{body}\n")
    (folder / name).chmod(0o700)
    return folder / f"{name}.log"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A folder that is the whole path, and a command that runs the real compiler."""
    real = f'PATH="{os.environ["PATH"]}" exec {shutil.which("cc")} "$@"'
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    return tmp_path, real


@pytest.mark.parametrize("fails_at", ["*", "*-lm*"], ids=["probing", "linking"])
def test_a_compiler_that_fails_is_asked_once_and_the_next_is_tried(cache, tools, fails_at):
    folder, real = tools
    log = script(folder, "cc", f'case "$*" in {fails_at}) exit 1;; esac\n{real}')
    script(folder, "gcc", real)
    assert answer(11) == 11
    calls = log.read_text()
    assert answer(12) == 12 and log.read_text() == calls


def test_a_failed_link_is_explained_by_the_linkers_line(cache, tools):
    folder, real = tools
    failure = "echo 'ld: cannot find -lm' >&2; echo 'collect2: error: ld returned 1' >&2; exit 1"
    script(folder, "cc", f'case "$*" in *-lm*) {failure};; esac\n{real}')
    assert "cannot find -lm" in trained().explain()


def test_apples_stub_is_never_run(cache, tools, monkeypatch):
    folder, _ = tools
    log = script(folder, "cc", "exit 1")
    script(folder, "xcode-select", "exit 2")
    monkeypatch.setattr(compiler, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(compiler, "_APPLES", str(folder))
    with pytest.raises(Unavailable, match=r"no C compiler was found; pip install .*\[compiler\]"):
        compiler.find()
    assert not log.exists()


def test_the_compiler_of_the_extra_comes_last(cache, tools, monkeypatch):
    folder, real = tools
    (folder / "ziglang").mkdir()
    log = script(folder / "ziglang", "zig", f"shift\n{real}")
    wheel = types.SimpleNamespace(origin=str(folder / "ziglang/__init__.py"))
    monkeypatch.setattr(compiler, "find_spec", lambda name: wheel)
    assert answer(13) == 13 and log.exists()


def test_as_on_windows_where_a_loaded_library_is_locked(tools, tmp_path, monkeypatch, builds):
    folder, real = tools
    script(
        folder,
        "my cc",
        'case "$*" in *-fPIC*) exit 1;; esac\n' + real.replace('"$@"', '-fPIC "$@"'),
    )
    loaded, load, unlink = set(), ctypes.CDLL, os.unlink

    def locked(path, **options):
        if os.path.basename(path) in loaded:
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(store, "ON_WINDOWS", True)
    monkeypatch.setattr(ctypes, "CDLL", lambda p: (loaded.add(os.path.basename(p)), load(p))[1])
    monkeypatch.setattr(os, "unlink", locked)
    monkeypatch.delattr(os, "getuid")
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "local"))
    monkeypatch.setenv("CC", f'"{folder}/my cc" -DPLACE=C:\\tools')
    assert [answer(14), answer(14)] == [14, 14] and len(builds) == 1
    assert compiler.find().program[1] == "-DPLACE=C:\\tools"
    assert [entry.name for entry in (tmp_path / "local").rglob("*.dll")] == [*loaded]


def test_no_process_maps_an_entry_and_a_second_writer_leaves_it_alone(cache, monkeypatch):
    answer(15)
    (entry,) = cache.iterdir()
    inode = entry.stat().st_ino
    monkeypatch.setattr(type(cache), "glob", lambda *args: [])  # As if both had begun at once.
    assert answer(15) == 15 and entry.stat().st_ino == inode
    if (maps := Path("/proc/self/maps")).exists():
        assert str(entry) not in maps.read_text()
