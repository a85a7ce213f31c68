"""Finding and calling the code that a config names, and pointing at it when it fails."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pyro_devguide.parallel import RankLostError
from pyro_devguide.runner.messages import RunError, quoted, suggestion

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
    str(Path(__file__).parents[1]) + os.sep,
    "<",
)
# A file that a config names is the user's, even where it is installed among the libraries.
_named_files: set[str] = set()
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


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


class Parameters:
    """The keyword arguments that some callables accept between them."""

    def __init__(self, *callables: Callable[..., Any]) -> None:
        self.named: dict[str, inspect.Parameter] = {}
        for function in callables:
            function = function.forward if isinstance(function, torch.nn.Module) else function
            listed = inspect.signature(function).parameters.values()
            self.takes_any = any(p.kind is p.VAR_KEYWORD for p in listed)
            by_name = (p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
            self.named = {p.name: p for p in by_name} | self.named

    def require(self, name: str, key: str) -> None:
        """Refuse a name that is not accepted. ``key`` is where the config gives it."""
        if name not in self.named and not self.takes_any:
            hint = suggestion(name, self.named)
            raise RunError(f"{key}: there is no argument {quoted(name)}. {hint}")

    def kind(self, name: str) -> type | None:
        """The plain type that an argument's annotation, or else its default, declares."""
        parameter = self.named.get(name)
        for hint in (parameter.annotation, type(parameter.default)) if parameter else ():
            for kind in (bool, int, float, str):
                if hint in (kind, kind.__name__):
                    return kind
        return None

    def value(self, name: str, value: Any, key: str) -> Any:
        """Read 2 as 2.0, or ``no`` as false, where the argument says so."""
        kind = self.kind(name)
        if kind is float and type(value) is int:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if kind is str or not isinstance(value, str) or value.lower() not in _SWITCHES:
            return value
        if kind is bool:
            return _SWITCHES[value.lower()]
        # As a word, `no` would count as true.
        raise RunError(
            f"{key}.{name}: {quoted(value)} could be a switch or a word. Write true or false, "
            f"or annotate the argument as `{name}: str`."
        )

    def checked(self, options: Mapping[str, Any], key: str) -> dict[str, Any]:
        """A config's options, ready to be passed."""
        for name in options:
            self.require(name, key)
        return {name: self.value(name, value, key) for name, value in options.items()}
