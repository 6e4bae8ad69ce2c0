"""Opens a gRPC channel to a broker, for the client and the relay alike."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from policy_broker_client.errors import UserError

DEFAULT_ADDRESS = "localhost:5004"
MAX_MESSAGE_BYTES = 256 << 20
ADDRESS = re.compile(r"(?P<host>\[[0-9A-Fa-f:.]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")
LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|\[::1\]")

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

    def open_channel(self) -> grpc.Channel:
        """Each channel has a TCP connection of its own, because the broker takes a connection for one player."""
        parts = ADDRESS.fullmatch(self.address)
        if not parts or not 0 < int(parts["port"]) < 65536:
            raise UserError(f"{self.address!r} is not an address; write HOST:PORT, such as {DEFAULT_ADDRESS}.")
        options = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # gRPC would send even loopback traffic to the proxy that http_proxy names.
            ("grpc.enable_http_proxy", int(not LOOPBACK.fullmatch(parts["host"]))),
            # The default grows to two minutes, for which a restarted broker would seem to be down.
            ("grpc.max_reconnect_backoff_ms", 2000),
        ]
        if self.tls or self.ca_file is not None:
            return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(self._roots()), options)
        return grpc.insecure_channel(self.address, options)

    def _roots(self) -> bytes | None:
        if self.ca_file is None:
            return None
        try:
            ssl.create_default_context(cafile=self.ca_file)  # gRPC reports a bad file only as a failed connection.
            return Path(self.ca_file).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot use the CA file {self.ca_file}: {error.strerror}; give a PEM file.") from error
