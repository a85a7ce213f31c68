"""The ``pyro-devguide`` command: from a config and a table to a run folder."""
