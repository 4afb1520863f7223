import pytest

pytest.register_assert_rewrite("tests.integrations.trl.support")


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")
