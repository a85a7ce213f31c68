"""``python -m pyro_devguide``: the same as the ``pyro-devguide`` command."""

from pyro_devguide.runner.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
