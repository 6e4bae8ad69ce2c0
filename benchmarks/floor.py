"""The broker's transport with nothing behind it. floor.py PORT serves until its input closes."""

import sys

from policy_broker_client.serving.event_loop import EventLoop
from policy_broker_client.serving.listener import EXCHANGE, bind, unity_server
from policy_broker_client.wire.actions import step_reply

REPLY = step_reply()


def tick(calls) -> bool:
    for call in calls:
        call.reply(REPLY)
    return False


if __name__ == "__main__":
    server = unity_server(players=2000)
    loop = EventLoop(server, [EXCHANGE])
    bind(server, ["127.0.0.1"], int(sys.argv[1]))
    loop.start(tick)
    sys.stdin.read()
    loop.stop(0)
