"""Opens a gRPC channel to a broker, for the client, the relay and the simulated player alike."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from policy_broker_client.errors import UserError

DEFAULT_ADDRESS = "localhost:5004"
MAX_MESSAGE_BYTES = 256 << 20
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|\[::1\]")

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Endpoint:
    """Where a broker is and how to be let in. `tls` trusts gRPC's public roots; a `ca_file` implies TLS."""

    address: str = DEFAULT_ADDRESS
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: Path | str | None = None

    def metadata(self) -> Metadata:
        """Pass this with every call."""
        if self.token is None:
            return ()
        token = self.token.strip()  # A token read from a file ends in a line break.
        if not (token and token.isascii() and token.isprintable()):
            raise UserError("The token must be one line of printable ASCII; copy it again from the broker's settings.")
        return (("authorization", f"Bearer {token}"),)

    def __post_init__(self) -> None:
        parts = _ADDRESS.fullmatch(self.address)
        if not parts or not 0 < int(parts["port"]) < 65536:
            raise UserError(f"{self.address!r} is not an address; write HOST:PORT, such as {DEFAULT_ADDRESS}.")

    def open_channel(self) -> grpc.Channel:
        options = {
            "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            # The default grows to two minutes, for which a restarted broker would seem to be down.
            "grpc.max_reconnect_backoff_ms": 2000,
        }
        return open_channel(self.address, self.credentials(), options)

    def credentials(self) -> grpc.ChannelCredentials | None:
        return grpc.ssl_channel_credentials(self._roots()) if self.tls or self.ca_file is not None else None

    def _roots(self) -> bytes | None:
        if self.ca_file is None:
            return None
        try:
            ssl.create_default_context(cafile=self.ca_file)  # gRPC reports a bad file only as a failed connection.
            return Path(self.ca_file).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot use the CA file {self.ca_file}: {error.strerror}; give a PEM file.") from error


def open_channel(address: str, credentials: grpc.ChannelCredentials | None, options: Mapping[str, int]) -> grpc.Channel:
    """Each channel has a TCP connection of its own, because the broker takes a connection for one player."""
    # gRPC would send even loopback traffic to the proxy that http_proxy names.
    common = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_http_proxy": int(not is_local(address))}
    pairs = list({**common, **options}.items())
    return grpc.secure_channel(address, credentials, pairs) if credentials else grpc.insecure_channel(address, pairs)


def is_local(address: str) -> bool:
    return bool(_LOOPBACK.fullmatch(address.rpartition(":")[0]))
