import pytest

from support.api import running


@pytest.fixture
def api(tmp_path):
    with running(tmp_path / "home", redis=False) as api:
        yield api
