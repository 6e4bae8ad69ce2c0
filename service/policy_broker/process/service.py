"""The whole service, from its settings to its shutdown."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from policy_broker.config.settings import Settings
from policy_broker.process.metrics_port import HttpServer
from policy_broker.process.supervisor import Supervisor, wait_for_orphans
from policy_broker.process.worker import Worker
from policy_broker.repository.discovery import RUN_CONFIGURATION, discover
from policy_broker.repository.model_sources import Sources
from policy_broker.transport.access import check_exposure, server_credentials
from policy_broker_client import logs
from policy_broker_client.addresses import free_port, join_address, listening_hosts
from policy_broker_client.errors import UserError


class Ports(NamedTuple):
    grpc: int
    metrics: int


@contextmanager
def running(settings: Settings) -> Iterator[Ports]:
    """Yields once the port serves, with or without a model, and drains on the way out."""
    hosts = listening_hosts(settings.host)
    # A mistake is reported before anything starts.
    check_exposure(settings, hosts)
    server_credentials(settings)
    configured = Sources(settings)
    configured.require_paths()
    sources = list(configured.watched)
    for source in sources:
        _refuse_folder_of_runs(source)
    _refuse_other_formats(sources, allow_pt2=settings.allow_pt2)
    try:
        port = free_port(hosts, settings.port, "--port")
    except UserError:
        wait_for_orphans(settings.port)
        port = free_port(hosts, settings.port, "--port")
    metrics_port = free_port(hosts, settings.metrics_port, "--metrics-port")

    with ExitStack() as http_stack, ExitStack() as serving_stack:
        serving = (Supervisor if settings.workers > 1 else Worker)(settings, hosts, port)
        serving_stack.callback(serving.stop)
        http_stack.callback(HttpServer(serving, hosts, metrics_port).stop)
        serving.start()
        if not serving.status()["models"]:
            places = " or ".join(map(str, sources))
            logs.warning("no_models", detail=f"agents idle until a usable <Behavior>.onnx appears at {places}")
        logs.info("access", may_connect=settings.access)
        logs.info("ready", address=join_address(hosts[0], port), metrics=join_address(hosts[0], metrics_port))
        yield Ports(port, metrics_port)
        logs.info("draining")
    logs.info("stopped")


def _refuse_folder_of_runs(source: Path) -> None:
    runs = [file.parent for file in source.glob(f"*/{RUN_CONFIGURATION}") if not file.parent.name.startswith(".")]
    if runs and not discover(source):
        latest = max(runs, key=lambda run: run.stat().st_mtime)
        raise UserError(f"{source} holds training runs, not models. Name one of them, such as {latest}")


def _refuse_other_formats(sources: list[Path], *, allow_pt2: bool) -> None:
    """A folder may yet be filled and a model mended, but waiting will not help a file of another kind."""
    servable = (".onnx", ".pt2") if allow_pt2 else (".onnx",)
    if all(source.is_file() and source.suffix.lower() not in servable for source in sources):
        from policy_broker.compiler.loading import load_model, prepare_torch

        prepare_torch("cpu")
        for source in sources:
            load_model(source)  # says why, unless it is ONNX under another name
