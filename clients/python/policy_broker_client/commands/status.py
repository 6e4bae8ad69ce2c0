import re
from typing import Annotated

from typer import Option

from policy_broker_client.errors import UserError

_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]+)")


def status(
    host: Annotated[
        str, Option(metavar="HOST[:PORT]", help="The broker. A port here is its metrics port.")
    ] = "localhost",
    metrics_port: Annotated[int, Option(envvar="POLICY_BROKER_METRICS_PORT", min=1, max=65535)] = 9504,
    as_json: Annotated[bool, Option("--json", help="Print /status as it comes.")] = False,
) -> None:
    """Show what is loaded and connected, and why nothing moves."""
    import json

    from rich.console import Console

    from policy_broker_client.status import fetch_status, show_status

    if parts := _WITH_PORT.fullmatch(host):
        host, metrics_port = parts[1], int(parts[2])
    if "/" in host or metrics_port > 65535:
        raise UserError("--host takes HOST or HOST:PORT, such as localhost:9504")
    document = fetch_status(host.strip("[]"), metrics_port)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        show_status(document, Console())
