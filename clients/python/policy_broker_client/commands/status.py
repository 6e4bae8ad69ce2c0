from typing import Annotated

from typer import Option


def status(
    host: Annotated[str, Option(help="The broker's address.")] = "localhost",
    metrics_port: Annotated[int, Option(envvar="POLICY_BROKER_METRICS_PORT", min=1, max=65535)] = 9504,
    as_json: Annotated[bool, Option("--json", help="Print /status as it comes.")] = False,
) -> None:
    """Show what is loaded and connected, and why nothing moves."""
    import json

    from rich.console import Console

    from policy_broker_client.status import fetch_status, show_status

    document = fetch_status(host, metrics_port)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        show_status(document, Console())
