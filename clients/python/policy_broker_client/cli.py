"""The `policy-broker` command as the client installs it alone. The server adds its own commands to the same app."""

import os
import sys
from collections.abc import Callable

import typer

from policy_broker_client.commands.dataset import dataset
from policy_broker_client.commands.play import play
from policy_broker_client.commands.relay import relay
from policy_broker_client.commands.status import status
from policy_broker_client.errors import UserError
from policy_broker_client.logs import printable


def build_app(*server_commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        help="Serves Torch policies to unmodified Unity ML-Agents players.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    commands: list[Callable[..., None]] = [*server_commands, status, play, relay, dataset]
    for command in commands:
        app.command()(command)
    return app


def run(app: typer.Typer) -> None:
    # gRPC's core prints notes on routine events, such as each GOAWAY, in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="policy-broker")
    except UserError as error:
        sys.exit(f"policy-broker: {printable(str(error))}")


def main() -> None:
    run(build_app())
