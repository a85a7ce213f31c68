import sys

import pytest

from tests.support.project import Project


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project(tmp_path, capsys)
