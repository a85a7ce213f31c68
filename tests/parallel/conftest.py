import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory)
    yield pair
    pair.close()
