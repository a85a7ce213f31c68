import sys

import pytest


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    from tests.support.project import Project  # It needs pandas, which `-m cuda` can do without.

    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project(tmp_path, capsys)
