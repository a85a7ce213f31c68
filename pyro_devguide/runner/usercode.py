"""Finding and calling the code that a config names, and pointing at it when it fails."""

import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyro_devguide.parallel import RankLostError
from pyro_devguide.runner.messages import RunError, quoted, suggestion

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
    str(Path(__file__).parents[1]) + os.sep,
    "<",
)
# A file that a config names is the user's, even where it is installed among the libraries.
_named_files: set[str] = set()


@contextmanager
def blamed_on(activity: str) -> Iterator[None]:
    """Turn an exception into a short message that shows the user's own line."""
    try:
        yield
    except (RunError, RankLostError):
        raise
    except Exception as error:
        raise RunError(f"{activity} failed: {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    """An exception in a few lines, with the innermost frames that are not a library's."""
    if isinstance(error, SyntaxError):
        where = f"{error.filename}, line {error.lineno}"
        return f"SyntaxError: {error.msg}\n  {where}\n    {(error.text or '').strip()}"
    # Pyro appends a table with a row for every site.
    message = str(error).partition("Trace Shapes:")[0].strip()
    lines = [f"{type(error).__name__}: {message[:600]}{'...' * (len(message) > 600)}"]
    lines += getattr(error, "__notes__", ())
    # Pyro also raises a copy of some errors, so the user's line may be in the cause.
    frames = traceback.extract_tb(error.__traceback__)
    frames += traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    own = [frame for frame in frames if _is_users(frame.filename)]
    shown = {(f.filename, f.lineno): f for f in own[-3:]}.values()
    lines += [f"  {f.filename}, line {f.lineno}, in {f.name}\n    {f.line}" for f in shown]
    return "\n".join(lines)


def _is_users(filename: str) -> bool:
    in_library = filename.startswith(_LIBRARIES) or "site-packages" in filename
    return filename in _named_files or not in_library


def load(name: str, key: str) -> tuple[Any, Path | None]:
    """What ``file.py:name`` or ``package.module:name`` names, and the file that it is in."""
    where, _, attributes = name.rpartition(":")
    if not where or not attributes:
        raise RunError(f"{key}: write {quoted(name)} as file.py:name or package.module:name.")
    with blamed_on(f"{key}: importing {where}"):
        found = module = _import_file(Path(where), key) if where.endswith(".py") else _import(where)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            names = [name for name in dir(found) if callable(getattr(found, name, None))]
            hint = suggestion(attribute, (name for name in names if not name.startswith("_")))
            raise RunError(f"{key}: {where} has no {quoted(attribute)}. {hint}")
        found = getattr(found, attribute)
    if not callable(found):
        raise RunError(f"{key}: {attributes} in {where} is not a function or a class.")
    file = getattr(module, "__file__", None)
    _named_files.add(file or "")
    return found, Path(file) if file else None


def _import(name: str) -> Any:
    # `python -m` looks in the current folder, and the installed command should agree with it.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path, key: str) -> Any:
    if not path.is_file():
        raise RunError(f"{key}: there is no file {path}. Paths start at the config's folder.")
    # A private name keeps a file called random.py, or two called models.py, from clashing.
    name = f"_config_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # For the modules beside it.
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def forget_files() -> None:
    """Make the next ``load`` run its file afresh, so that one run leaves nothing to the next."""
    for name in [name for name in sys.modules if name.startswith("_config_")]:
        del sys.modules[name]
