"""The `policy-broker` command as the client installs it alone. The server adds its own commands to the same app."""

import sys

import typer

from policy_broker_client.errors import UserError


def client_app() -> typer.Typer:
    app = typer.Typer(
        help="Serves Torch policies to unmodified Unity ML-Agents players.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    return app


def run(app: typer.Typer) -> None:
    try:
        app()
    except UserError as error:
        sys.exit(f"policy-broker: {error}")


def main() -> None:
    run(client_app())
