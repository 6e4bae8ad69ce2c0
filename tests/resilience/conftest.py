from types import SimpleNamespace

import pytest
import trustme

from support.behaviors import write_ball, write_memory
from support.broker import RunningBroker


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_ball(folder / "Ball.onnx")
    write_memory(folder / "Memory.onnx")
    return folder


@pytest.fixture(scope="module")
def replicas(models):
    """Two brokers that are alike."""
    flags = "--models", models, "--deterministic"
    with RunningBroker(*flags, wait=False) as one, RunningBroker(*flags, wait=False) as two:
        yield one.wait_until_ready(), two.wait_until_ready()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    files = SimpleNamespace(**{name: folder / f"{name}.pem" for name in ("issuer", "other_issuer", "chain", "key")})
    issuer = trustme.CA()
    issuer.cert_pem.write_to_path(files.issuer)
    trustme.CA().cert_pem.write_to_path(files.other_issuer)
    certificate = issuer.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(files.chain)
    certificate.private_key_pem.write_to_path(files.key)
    return files
