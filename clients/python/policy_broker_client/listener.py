"""A gRPC server that Unity can call, as the broker and the relay both run one."""

import sys
from collections.abc import Callable

import grpc

from policy_broker_client import logs
from policy_broker_client.addresses import join_address
from policy_broker_client.errors import UserError
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.threads import CallThreads
from policy_broker_client.wire.limits import MAX_REQUEST_BYTES

UNITY_SERVICE = unity_pb2.DESCRIPTOR.services_by_name["UnityToExternalProto"].full_name
# A status text travels in a header, and clients drop a call whose headers pass 8 KiB.
MAX_DETAIL_LENGTH = 600


def unity_server(
    exchange: Callable[[bytes, grpc.ServicerContext], bytes], threads: int, *, share_port: bool = False
) -> grpc.Server:
    _allow_open_files(3 * threads)
    server = grpc.server(
        CallThreads(threads),
        options=[
            # gRPC shares a port with any other process that asks, unless told not to.
            ("grpc.so_reuseport", share_port),
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
            # By default gRPC sheds calls once 1,000 are waiting, or one has waited 30 s. That would close games.
            ("grpc.server.max_pending_requests", 4 * threads),
            ("grpc.server.max_pending_requests_hard_limit", 4 * threads),
            ("grpc.server_max_unrequested_time_in_server", 3600),
            ("grpc.enable_channelz", False),  # nothing reads what it counts
            # Relays ping, to notice a machine that has died.
            ("grpc.keepalive_permit_without_calls", True),
            ("grpc.http2.max_ping_strikes", 0),
        ],
    )
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Exchange": grpc.unary_unary_rpc_method_handler(exchange)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(UNITY_SERVICE, handlers)])
    server.add_registered_method_handlers(UNITY_SERVICE, handlers)  # as generated code does: a quicker look-up
    return server


def bind(server: grpc.Server, hosts: list[str], port: int, credentials: grpc.ServerCredentials | None = None) -> None:
    for host in hosts:
        address = join_address(host, port)
        try:
            if credentials:
                server.add_secure_port(address, credentials)
            else:
                server.add_insecure_port(address)
        except RuntimeError as error:
            raise UserError(f"cannot listen on {address}. Choose another port with --port") from error


def _allow_open_files(wanted: int) -> None:
    """Every player takes a socket or two. The usual limit is 256 or 1,024, and past it a hello hangs."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        if soft != resource.RLIM_INFINITY and soft < possible:
            resource.setrlimit(resource.RLIMIT_NOFILE, (possible, hard))
    except (ValueError, OSError):  # macOS has a further cap of its own
        possible = soft
    if possible < wanted // 3:
        logs.warning("few_open_files", detail=f"only {possible} files may be open, and each player takes one")
