import pytest

from pyro_devguide.svi.pace import Pace


@pytest.fixture(autouse=True)
def replay_only(request, monkeypatch):
    """Compiling takes seconds, so only slow tests go on from replayed steps."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(Pace, "compiles", lambda *args: False)
