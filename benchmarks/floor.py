"""A grpcio server that does nothing, which no Python broker can beat. floor.py PORT serves until its input closes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

# Status 200 and an empty rl_input.
REPLY = bytes.fromhex("0a0308c8011a020a00")

if __name__ == "__main__":
    handlers = {"Exchange": grpc.unary_unary_rpc_method_handler(lambda request, context: REPLY)}
    server = grpc.server(
        ThreadPoolExecutor(2000),
        [grpc.method_handlers_generic_handler("communicator_objects.UnityToExternalProto", handlers)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    sys.stdin.read()
    server.stop(0)
