import pytest

from tests.formats import write_format
from tests.support.sglang_launches import become_scheduler


@pytest.fixture(scope="session")
def _scheduler(tmp_path_factory):
    become_scheduler(write_format(tmp_path_factory.mktemp("model"), "block"))


@pytest.fixture
def enabled(_scheduler, monkeypatch):
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    monkeypatch.setenv("SM12X_FORCE", "1")
