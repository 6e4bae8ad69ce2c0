import logging
from typing import Annotated

from typer import Option

from policy_broker_client.logs import configure_logging


def demo(
    port: Annotated[int | None, Option(help="The gRPC port. Default: 5004.")] = None,
    metrics_port: Annotated[int | None, Option(help="The port of /metrics and /status. Default: 9504.")] = None,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long.", show_default="Ctrl-C")] = None,
) -> None:
    """Serve the bundled policies to simulated players, and show their returns."""
    from policy_broker.configuration import load_settings
    from policy_broker.service import running
    from policy_broker.settings import BUNDLED_POLICIES
    from policy_broker_client.player.run import PlayOptions, play

    flags = {"models": BUNDLED_POLICIES, "host": "localhost", "port": port, "metrics_port": metrics_port}
    configure_logging(logging.WARNING)
    with running(load_settings(flags)) as ports:
        print(f"Serving the bundled policies on localhost:{ports.grpc}. Ctrl-C stops.")
        print(f"Metrics: http://localhost:{ports.metrics}/metrics")
        play(PlayOptions(address=f"localhost:{ports.grpc}", players=2, seconds=seconds))
