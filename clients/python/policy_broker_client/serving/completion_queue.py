"""Unary calls from gRPC's completion queue, with no thread for each call.

grpcio's public server starts a thread for every call. This is the only file that uses its private API instead, and
tests/transport/test_completion_queue.py holds grpcio to what is assumed here.
"""

import importlib
from collections.abc import Iterable
from time import time
from typing import Any

import grpc

from policy_broker_client.errors import UserError

# gRPC matches a new call with a request that is waiting for one. Calls beyond these wait inside gRPC.
_WAITING_REQUESTS = 128
# What one `take` returns at most, so that a tick's memory and the first caller's wait stay bounded.
_MOST_CALLS, _MOST_BYTES = 256, 2**22
# A status text travels in a header, and clients drop a call whose headers pass 8 KiB.
MAX_DETAIL_LENGTH = 600
_UNSUPPORTED = f"grpcio {grpc.__version__} lacks what Policy Broker needs. Install the version in constraints.txt"

try:
    _core: Any = importlib.import_module("grpc._cython.cygrpc")
    _Queue, _TIMEOUT = _core.CompletionQueue, _core.CompletionType.queue_timeout
    _Receive, _ReceiveClose = _core.ReceiveMessageOperation, _core.ReceiveCloseOnServerOperation
    _SendMetadata, _SendMessage = _core.SendInitialMetadataOperation, _core.SendMessageOperation
    _SendStatus, _OK = _core.SendStatusFromServerOperation, _core.StatusCode.ok
    _SendClose, _ReceiveMetadata = _core.SendCloseFromClientOperation, _core.ReceiveInitialMetadataOperation
    _ReceiveStatus = _core.ReceiveStatusOnClientOperation
except (ImportError, AttributeError) as missing:
    raise UserError(f"{_UNSUPPORTED}: {missing}") from missing

_SENT, _WOKEN = object(), object()
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Call:
    """A call whose request has arrived. Answer it once, from any thread."""

    __slots__ = ("_call", "metadata", "method", "peer", "request")

    def __init__(self, call: Any, method: str, metadata: Iterable[tuple[str, Any]]) -> None:
        self._call = call
        self.method = method
        self.metadata: dict[str, Any] = dict(metadata)
        # The caller's address and port.
        self.peer: str = call.peer().decode()
        self.request = b""

    def reply(self, message: bytes) -> None:
        operations = _SendMetadata(None, 0), _SendMessage(message, 0), _SendStatus(None, _OK, b"", 0), _ReceiveClose(0)
        self._call.start_server_batch(operations, _SENT)

    def fail(self, code: grpc.StatusCode, detail: str) -> None:
        status = _SendStatus(None, code.value[0], detail[:MAX_DETAIL_LENGTH].encode(errors="replace"), 0)
        self._call.start_server_batch((_SendMetadata(None, 0), status, _ReceiveClose(0)), _SENT)


class CompletionQueue:
    """Serves `methods` for a server that has yet to start. Only `wake` may come from another thread."""

    def __init__(self, server: Any, methods: Iterable[str]) -> None:
        # Calls that have begun to arrive, and whose reply has not been sent in full.
        self.open_calls = 0
        self._queue = _Queue()
        self._methods = list(methods)
        self._receiving = self._requests = 0
        self._latest: Any = None
        self._lone_peer = ""
        try:
            self._request_call = server._cy_server.request_registered_call
            server._cy_server.register_completion_queue(self._queue)
            for method in self._methods:
                server._cy_server.register_method(method)
        except AttributeError as missing:
            raise UserError(f"{_UNSUPPORTED}: {missing}") from missing

    def start(self) -> None:
        """Call this once the server has started."""
        for method in self._methods * _WAITING_REQUESTS:
            self._request(method)

    def take(self, timeout: float) -> list[Call]:
        """Every call that is ready. Waits for the first only, and no longer than `timeout` or until `wake`."""
        poll, deadline = self._queue.poll, time() + timeout
        calls: list[Call] = []
        size = 0
        while (event := poll(deadline)).completion_type != _TIMEOUT:
            tag = event.tag
            if tag is _SENT:
                self.open_calls -= 1
            elif tag is _WOKEN:
                deadline = 0
            elif isinstance(tag, str):
                self._accept(event)
            elif self._receive(tag, event.batch_operations[0].message()):
                calls.append(tag)
                size += len(tag.request)
                # One more poll would only delay a caller that was alone last time too.
                is_alone = tag.peer == self._lone_peer and not self._receiving
                if is_alone or len(calls) == _MOST_CALLS or size > _MOST_BYTES:
                    break
                deadline = 0
        if calls:
            self._lone_peer = calls[0].peer if len(calls) == 1 else ""
        return calls

    def wake(self) -> None:
        """An empty batch completes at once, even on a finished call. Before the first call, `take` must time out."""
        if (call := self._latest) is not None:
            call.start_server_batch((), _WOKEN)

    def close(self) -> None:
        """Call this once the server has cancelled its calls. It finishes stopping only when none is referred to."""
        self._latest = None
        while self._requests or self._receiving:
            self.take(0.01)
        self._latest = None
        self.take(0)

    def _request(self, method: str) -> None:
        try:
            self._request_call(self._queue, self._queue, method, method)
        except ValueError:  # the server is stopping
            return
        self._requests += 1

    def _accept(self, event: Any) -> None:
        self._requests -= 1
        if event.success:
            call = self._latest = event.call
            call.start_server_batch((_Receive(0),), Call(call, event.tag, event.invocation_metadata))
            self._receiving += 1
            self.open_calls += 1
            self._request(event.tag)

    def _receive(self, call: Call, request: bytes | None) -> bool:
        self._receiving -= 1
        if request is None:  # cancelled, too large, or closed with no message
            call.fail(grpc.StatusCode.INVALID_ARGUMENT, "the call holds no request")
            return False
        call.request = request
        return True


class CallError(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode(self.args[0])

    def details(self) -> str:
        return str(self.args[1])


class UnaryMethod:
    """The calling side: what `channel.unary_unary(method)` does, with less Python around it. Threads may share it."""

    def __init__(self, channel: Any, method: str) -> None:
        self._channel = channel  # closes when it is collected
        self._method = method.encode()
        try:
            self._start = channel._channel.segregated_call
        except AttributeError as missing:
            raise UserError(f"{_UNSUPPORTED}: {missing}") from missing

    def __call__(self, request: bytes, timeout: float | None, metadata: Iterable[tuple[str, str]]) -> bytes:
        """Raises CallError, or ValueError if the channel is closed."""
        message, status = _Receive(0), _ReceiveStatus(0)
        send = _SendMetadata(metadata, 0), _SendMessage(request, 0), _SendClose(0)
        batches = (((*send, _ReceiveMetadata(0), message, status), None),)
        deadline = None if timeout is None else time() + timeout
        self._start(0, self._method, None, deadline, metadata, None, batches).next_event()
        if status.code() != _OK:
            raise CallError(_CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details())
        reply: bytes | None = message.message()
        if reply is None:
            raise CallError(grpc.StatusCode.INTERNAL, "the reply holds no message")
        return reply
