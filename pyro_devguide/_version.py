"""The version, where `setup.cfg` and the runner can read it without a circle of imports."""

__version__ = "0.3.0"
