"""The whole service, from its settings to its shutdown."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from policy_broker.models.catalog import model_sources
from policy_broker.settings import Settings
from policy_broker.transport.access import check_exposure, server_credentials
from policy_broker.transport.http import HttpServer
from policy_broker.transport.workers import Supervisor
from policy_broker.worker import Worker
from policy_broker_client import logs
from policy_broker_client.addresses import free_port, join_address, listening_hosts


class Ports(NamedTuple):
    grpc: int
    metrics: int


@contextmanager
def running(settings: Settings) -> Iterator[Ports]:
    """Yields once the service is ready, and drains on the way out."""
    hosts = listening_hosts(settings.host)
    # A mistake is reported before anything starts.
    check_exposure(settings, hosts)
    server_credentials(settings)
    model_sources(settings)
    port = free_port(hosts, settings.port, "--port")
    metrics_port = free_port(hosts, settings.metrics_port, "--metrics-port")

    with ExitStack() as http_stack, ExitStack() as serving_stack:
        serving = (Supervisor if settings.workers > 1 else Worker)(settings, hosts, port)
        serving_stack.callback(serving.stop)
        http_stack.callback(HttpServer(serving, hosts, metrics_port).stop)
        serving.start()
        if not serving.status()["models"]:
            logs.warning("no_models", detail="agents idle until a <Behavior>.onnx appears in the models folder")
        logs.info("ready", address=join_address(hosts[0], port), metrics=join_address(hosts[0], metrics_port))
        yield Ports(port, metrics_port)
        logs.info("draining")
    logs.info("stopped")
