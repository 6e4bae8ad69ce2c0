"""Who may call: bearer tokens, TLS, and the rule that leaving loopback takes one or an explicit flag."""

import hashlib
import hmac
import ssl

import grpc

from policy_broker.config.settings import Settings
from policy_broker.errors import UnauthenticatedError
from policy_broker_client.addresses import is_loopback
from policy_broker_client.errors import UserError
from policy_broker_client.tokens import read_credential, read_tokens


class Tokens:
    """Keeps only digests, which are all of one length and so compare in constant time."""

    def __init__(self, settings: Settings) -> None:
        tokens = read_tokens(settings.token.get_secret_value() if settings.token else None, settings.token_file)
        self._digests = [_digest(f"Bearer {token}") for token in tokens]

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def check(self, authorization: str | None) -> None:
        if authorization is None:
            raise UnauthenticatedError("missing token: this broker needs one. Set POLICY_BROKER_TOKEN for the caller")
        digest = _digest(authorization)
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise UnauthenticatedError("wrong token: this broker does not accept it")


def check_exposure(settings: Settings, hosts: list[str]) -> None:
    if not (Tokens(settings).required or settings.allow_unauthenticated or all(map(is_loopback, hosts))):
        raise UserError(
            f"--host {settings.host} lets other machines in. Set a token with --token-file or POLICY_BROKER_TOKEN, "
            "or pass --allow-unauthenticated"
        )


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    key, certificate = read_credential(settings.tls_key), read_credential(settings.tls_cert)
    try:  # gRPC would only say that it cannot bind
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError as error:
        raise UserError(
            f"{settings.tls_cert} and {settings.tls_key} are not a PEM certificate and its unencrypted key"
        ) from error
    return grpc.ssl_server_credentials([(key, certificate)])


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
