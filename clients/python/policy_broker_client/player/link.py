"""A player's own connection, and the ways in which its conversation can end."""

import time

import grpc

from policy_broker_client.connection import Metadata, open_channel
from policy_broker_client.errors import UserError
from policy_broker_client.logs import printable
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityMessageProto
from policy_broker_client.stubs.communicator_objects.unity_pb2_grpc import UnityToExternalProtoStub
from policy_broker_client.unreachable import why_unreachable
from policy_broker_client.wire.limits import MAX_REPLY_BYTES

CHANNEL_OPTIONS = {
    # Players simulate games on the broker's own network, whatever http_proxy says.
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": MAX_REPLY_BYTES,
    # Unity keeps its connection through a pause of any length.
    "grpc.client_idle_timeout_ms": 2**31 - 1,
}
RETRY_SECONDS = 0.1
# Unity would freeze for ever on a server that takes the handshake and stays silent.
HANDSHAKE_SECONDS = 60.0


class PlayerError(UserError):
    """Unity would not play on from here."""


class Refused(PlayerError):
    """The handshake failed, so Unity would fall back to its embedded model or heuristic."""

    def __init__(self, message: str, code: grpc.StatusCode | None = None) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(Refused):
    """No connection could be made."""


class CallFailed(PlayerError):
    """A call failed after the handshake, so Unity would quit."""


class ToldToQuit(PlayerError):
    """The server sent QUIT or a status other than 200."""


class BadReply(PlayerError):
    """Unity would throw on this reply, or be left unable to play."""


class Link:
    def __init__(self, address: str, metadata: Metadata, timeout: float | None) -> None:
        self.address = address
        self._metadata = tuple(metadata)
        self._timeout = timeout
        self._open()

    def _open(self) -> None:
        self._channel = open_channel(self.address, None, CHANNEL_OPTIONS)
        self._exchange = UnityToExternalProtoStub(self._channel).Exchange

    def reopen(self) -> None:
        self.close()
        self._open()

    def close(self) -> None:
        self._channel.close()

    def handshake(self, request: UnityMessageProto, wait: float = 0) -> UnityMessageProto:
        """Tries again for `wait` seconds while the server is unavailable."""
        deadline = time.monotonic() + wait
        while True:
            try:
                return self._exchange(request, self._timeout or HANDSHAKE_SECONDS, self._metadata)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() >= deadline:
                    raise self._refusal(error) from error
            time.sleep(RETRY_SECONDS)
            # A new channel has no reconnect back-off to wait for.
            self.reopen()

    def call(self, request: UnityMessageProto, timeout: float | None = None) -> UnityMessageProto:
        try:
            return self._exchange(request, timeout or self._timeout, self._metadata)
        except grpc.RpcError as error:
            cause = why_unreachable(error, tls=False) or _describe(error)
            raise CallFailed(f"a call to {self.address} failed, so Unity would quit: {cause}") from error

    def _refusal(self, error: grpc.RpcError) -> Refused:
        if cause := why_unreachable(error, tls=False):
            return Unreachable(f"{self.address}: {cause}", error.code())
        return Refused(f"{self.address} refused the player: {_describe(error)}", error.code())


def _describe(error: grpc.RpcError) -> str:
    return f"{printable(error.details() or 'no reason given')} ({error.code().name})"
