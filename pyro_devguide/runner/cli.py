"""The command line. Heavy libraries are imported only once a config has proved valid."""

import argparse
import io
import json
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from pyro_devguide import __version__
from pyro_devguide.runner import safe_yaml
from pyro_devguide.runner.config import load_config
from pyro_devguide.runner.messages import RunError, note
from pyro_devguide.runner.schema import Config
from pyro_devguide.runner.signals import Stopped
from pyro_devguide.runner.starter import write_starter


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options = _parse(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A label must not crash a terminal.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(str(message))  # type: ignore[assignment, misc]
            options.command(options)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RunError, OSError) as error:
        if getattr(options, "traceback", False):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except KeyboardInterrupt:
        print("stopped.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    from pyro_devguide.parallel import RankLostError, Team
    from pyro_devguide.runner import commands, sweep

    if config.sweep:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise RunError("a sweep starts its own processes. Run it with --jobs, not torchrun.")
        trials = sweep.expand(options.config, options.overrides)
        sweep.run_sweep(config.folder, trials, options.jobs, options.overwrite)
        return
    try:
        commands.run(config, options.resume, options.overwrite, Team.join(options.rank_timeout))
    except RankLostError as error:
        raise RunError(f"{error} Any checkpoint is intact. Continue with --resume.") from error


def _check(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    from pyro_devguide.runner import commands, sweep

    if not config.sweep:
        commands.check(config)
        return
    for trial in sweep.expand(options.config, options.overrides):
        print(f"\n{trial.name}")
        commands.check(trial.config)


def _predict(options: argparse.Namespace) -> None:
    from pyro_devguide.runner import commands

    commands.predict(options.run, options.file, options.output, options.overrides)


def _compare(options: argparse.Namespace) -> None:
    from pyro_devguide.runner import commands

    commands.compare([options.run, *options.others])


def _config(options: argparse.Namespace) -> None:
    print(safe_yaml.dump(load_config(options.config, options.overrides).resolved()), end="")


def _schema(options: argparse.Namespace) -> None:
    print(json.dumps(Config.model_json_schema(), indent=2))


def _init(options: argparse.Namespace) -> None:
    config = shlex.quote(str(write_starter(options.folder)))
    print(f"Wrote a config, a model and a table. Next: pyro-devguide run {config}")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="pyro-devguide", description="Fit a Pyro model to a table, as a config describes."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for name, command, purpose in [
        ("run", _run, "fit the model and write the run folder"),
        ("check", _check, "validate, trace the model and show its sites, without training"),
        ("predict", _predict, "write predictions for the rows of a new table"),
        ("compare", _compare, "rank runs by how well they predict their data"),
        ("init", _init, "write a working config, model and table to start from"),
        ("config", _config, "print the config with its defaults and overrides filled in"),
        ("schema", _schema, "print the JSON Schema of a config"),
    ]:
        parsers[name] = commands.add_parser(name, help=purpose, description=purpose)
        parsers[name].set_defaults(command=command)
    for name in ("run", "check", "config"):
        add = parsers[name].add_argument
        add("config", type=Path, metavar="CONFIG", help="a YAML file")
        add("overrides", nargs="*", default=[], metavar="key=value", help="such as fit.steps=500")
    for name in ("predict", "compare"):
        parsers[name].add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parsers["compare"].add_argument("others", type=Path, nargs="+", metavar="RUN")
    add = parsers["predict"].add_argument
    add("file", type=Path, metavar="FILE", help="a table with the model's columns")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as data.skip_lines=2")
    add("--output", type=Path, metavar="PATH", help="default: predictions.csv in the run folder")
    for name in ("run", "check", "config", "predict", "compare"):
        add = parsers[name].add_argument
        add("--traceback", action="store_true", help="show Python's traceback on an error")
    earlier = parsers["run"].add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="continue from the checkpoint")
    earlier.add_argument("--overwrite", action="store_true", help="replace earlier results")
    parsers["run"].add_argument(
        "--jobs", type=_count, default=1, metavar="N", help="how many runs of a sweep go at once"
    )
    parsers["run"].add_argument(
        "--rank-timeout",
        type=_count,
        metavar="SECONDS",
        help="under torchrun, how long to wait for a silent rank (default: 300)",
    )
    parsers["init"].add_argument("folder", nargs="?", type=Path, default=Path(), metavar="FOLDER")

    # argparse takes a list of positionals in one piece, but overrides may also follow a flag.
    options, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = [*getattr(options, "overrides", ()), *rest]
    return options
