"""What every gRPC method does first and last: admit the call, and turn a refusal into a status."""

from collections.abc import Mapping
from typing import Any, NoReturn

import grpc

from policy_broker import errors
from policy_broker.inference.interface import SpecMismatchError
from policy_broker.telemetry.metrics import Metrics
from policy_broker.transport.access import Tokens, UnauthenticatedError
from policy_broker.transport.gate import Gate
from policy_broker_client import logs
from policy_broker_client.listener import MAX_DETAIL_LENGTH
from policy_broker_client.wire.limits import LimitError

_STATUS: dict[type[Exception], tuple[grpc.StatusCode, str]] = {
    UnauthenticatedError: (grpc.StatusCode.UNAUTHENTICATED, "unauthenticated"),
    errors.MalformedRequestError: (grpc.StatusCode.INVALID_ARGUMENT, "malformed"),
    SpecMismatchError: (grpc.StatusCode.INVALID_ARGUMENT, "model_mismatch"),
    errors.UnsupportedVersionError: (grpc.StatusCode.UNIMPLEMENTED, "unsupported_version"),
    errors.UnknownSessionError: (grpc.StatusCode.FAILED_PRECONDITION, "unknown_session"),
    errors.UnknownBehaviorError: (grpc.StatusCode.NOT_FOUND, "unknown_behavior"),
    LimitError: (grpc.StatusCode.RESOURCE_EXHAUSTED, "limit"),
}


class Guard:
    def __init__(self, tokens: Tokens, gate: Gate, metrics: Metrics) -> None:
        self._tokens = tokens
        self._gate = gate
        self._metrics = metrics

    def __call__(self, context: grpc.ServicerContext) -> tuple[bytes, Mapping[str, Any]]:
        """Returns the caller's identity and the call's metadata, once the broker can serve. Aborts otherwise."""
        metadata: dict[str, Any] = dict(context.invocation_metadata())
        try:
            identity = self._tokens.identify(metadata.get("authorization"))
        except UnauthenticatedError as error:
            self.refuse(context, error)
        if not self._gate.is_open:
            self._gate.wait(context.peer())
        return identity, metadata

    def refuse(self, context: grpc.ServicerContext, error: Exception) -> NoReturn:
        known = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), None)
        code, reason = known or (grpc.StatusCode.INTERNAL, "internal_error")
        detail = str(error)[:MAX_DETAIL_LENGTH] if known else "the broker failed; its log has the traceback"
        self._metrics.refusals.labels(reason).inc()
        if not known:
            logs.exception("call_failed", error, peer=context.peer())
        elif not isinstance(error, errors.UnknownSessionError):  # part of every failover
            logs.warning("call_refused", peer=context.peer(), reason=reason, detail=detail)
        context.abort(code, detail)
