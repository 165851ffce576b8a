import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.harness import ROOT
from tests.ops.kit import Notifications, need, run


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "scripts.dist", folder, cwd=ROOT)
    return folder


@pytest.fixture
def open_folder():
    """Other users cannot enter pytest's own folders. Its path is also short enough for a Unix socket."""
    folder = Path(tempfile.mkdtemp(prefix="hearthd-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def notifications():
    if sys.platform != "linux":
        pytest.skip("abstract sockets are Linux's")
    listener = Notifications(f"@hearthd-{uuid.uuid4()}")
    yield listener
    listener.close()


@pytest.fixture
def certificate(tmp_path):
    need("openssl")
    chain, key = tmp_path / "chain.pem", tmp_path / "key.pem"
    kind = ["-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    names = ["-subj", "/CN=hearthd", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", *kind, *names, "-out", chain, "-keyout", key)
    return chain, key
