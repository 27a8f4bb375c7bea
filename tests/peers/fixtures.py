"""The peers as fixtures. A test gets each one running and empty, even if the last test left it stopped."""

import pytest

from tests.peers.laboratory import Laboratory
from tests.peers.orthanc import Orthanc
from tests.peers.seaweedfs import SeaweedFS
from tests.peers.storescp import Storescp


def _emptied(peer):
    peer.start()
    peer.clear()
    return peer


@pytest.fixture(scope="session")
def session_seaweedfs(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as peer:
        yield peer


@pytest.fixture
def seaweedfs(session_seaweedfs):
    return _emptied(session_seaweedfs)


@pytest.fixture(scope="session")
def session_orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc")) as peer:
        yield peer


@pytest.fixture
def orthanc(session_orthanc):
    return _emptied(session_orthanc)


@pytest.fixture
def locked_orthanc(tmp_path_factory):
    """Return an archive that asks for its `user` and `password`."""
    with Orthanc(tmp_path_factory.mktemp("orthanc"), password="test-archive-password") as peer:
        yield peer


@pytest.fixture
def storescp(tmp_path_factory):
    with Storescp(tmp_path_factory.mktemp("storescp")) as peer:
        yield peer


@pytest.fixture(scope="session")
def session_laboratory(tmp_path_factory):
    with Laboratory(tmp_path_factory.mktemp("laboratory")) as peer:
        yield peer


@pytest.fixture
def laboratory(session_laboratory):
    return _emptied(session_laboratory)
