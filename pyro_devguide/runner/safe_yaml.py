"""YAML that means what it looks like, within limits.

PyYAML follows YAML 1.1, where ``1e-3`` is text, ``no`` is false, ``010`` is 8 and ``1:30`` is 90.
It also lets a repeated key win in silence, and expands aliases without bound.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from pyro_devguide.errors import first_line
from pyro_devguide.runner.messages import RunError, quoted
from pyro_devguide.runner.text import read_bytes, to_utf8

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(_[0-9]{3})*"
_PLAIN_SCALARS = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """A YAML loader that makes only plain values."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    yaml_constructors: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        tag: yaml.SafeLoader.yaml_constructors[tag]
        for tag in [None, *(_TAG + kind for kind in ("null", "bool", "float", "str", "seq", "map"))]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        # The number of values in each finished node, and its height, with aliases expanded.
        self._extent: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._check_extent(0, self._depth, event.start_mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extent:
                raise _fault(f"the alias *{event.anchor} contains itself", event.start_mark)
            return node
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            children = [child for pair in node.value for child in pair]
        size = 1 + sum(self._extent[child][0] for child in children)
        height = max((1 + self._extent[child][1] for child in children), default=0)
        self._check_extent(size, height, node.start_mark)
        self._extent[node] = size, height
        return node

    @staticmethod
    def _check_extent(size: int, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _fault(f"nesting goes deeper than the limit of {MAX_DEPTH} levels", mark)
        if size > MAX_VALUES:
            problem = f"with aliases expanded, this passes the limit of {MAX_VALUES:,} values"
            raise _fault(problem, mark)

    @staticmethod
    def _check_keys(mapping: yaml.MappingNode) -> None:
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key must be a name", key.start_mark)
            if key.value in lines:
                problem = f"duplicate key {quoted(key.value)}, first on line {lines[key.value]}"
                raise _fault(problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either this loader or a YAML 1.1 one would take for something else."""


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))
for _kind, _pattern in _PLAIN_SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(f"({_pattern})$", re.I), None)


def parse(text: str, source: str) -> Any:
    """Parse YAML text. ``source`` names it in messages."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        line = text.split("\n")[number].rstrip("\r") if number <= text.count("\n") else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "\t" in line:
            problem += ". YAML takes spaces here, not tabs"
        raise RunError(f"{source}, line {number + 1}: {problem}: {quoted(line)}") from error
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"{source} is not valid YAML: {first_line(error)}") from error


def load(path: Path) -> Any:
    """Parse a YAML file."""
    content = read_bytes(path, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise RunError(
            f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB for a config. "
            "Move its data to a file, and name that under data.file."
        )
    # Text copied from a web page brings no-break spaces, which YAML does not take for spaces.
    text = to_utf8(content, str(path)).decode()
    return parse(re.sub(r"(?m)(^ *|[:,-])(\xa0[ \xa0]*)", _plain_spaces, text), str(path))


def _plain_spaces(match: re.Match[str]) -> str:
    return match[1] + " " * len(match[2])


def dump(value: Any) -> str:
    """YAML text that ``parse`` reads back as ``value``."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
