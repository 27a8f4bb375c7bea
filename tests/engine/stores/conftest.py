import pytest

from cattctl import Engine, Stores
from cattctl.engine.stores import s3_client
from tests.engine.stores.parts import MODEL, fake_store, use_s3


@pytest.fixture(autouse=True)
def one_attempt(monkeypatch):
    monkeypatch.setattr(s3_client, "ATTEMPTS", 1)  # or botocore pauses before the second


@pytest.fixture
def fake(monkeypatch, tmp_path):
    with fake_store() as server:
        use_s3(monkeypatch, tmp_path, server.environment)
        yield server


@pytest.fixture
def bucket(seaweedfs, monkeypatch, tmp_path):
    use_s3(monkeypatch, tmp_path, seaweedfs.environment)
    return seaweedfs


@pytest.fixture
def downloads(tmp_path):
    return tmp_path / "downloads"


@pytest.fixture
def stores(downloads):
    return Stores(folder=downloads)


@pytest.fixture
def reader(stores):
    with Engine(MODEL, threads=1, stores=stores) as engine:
        yield engine
