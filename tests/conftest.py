import os

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from feedloom.data.settings import load_settings
from feedloom.data.store.database import Store

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("FEEDLOOM_")]:
    del os.environ[variable]


@pytest.fixture
def store(tmp_path):
    store = Store(load_settings(tmp_path / "home", clock="events"))
    yield store
    store.close()
