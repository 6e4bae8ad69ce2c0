from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def check(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model file.")],
    demo: Annotated[Path | None, Option(metavar="FILE", help="A .demo recording of the game to compare with.")] = None,
    allow_pt2: Annotated[bool, Option(help="Load a torch.export archive, which can run code.")] = False,
) -> None:
    """Explain a model, or why it does not fit. Exits with 1 if it cannot be served, or cannot play the recording."""
    from policy_broker.cli.model_report import describe, measure_speed, try_on_demo
    from policy_broker.compiler.loading import load_model, prepare_torch
    from policy_broker.repository.discovery import explain_missing
    from policy_broker_client.demonstrations import read_demo
    from policy_broker_client.errors import UserError
    from policy_broker_client.logs import printable

    if not model.exists():
        raise UserError(explain_missing(model, "Name one .onnx model."))
    if not model.is_file():
        raise UserError(f"{model} is not a file. Name one .onnx model")
    recording = read_demo(demo) if demo else None
    prepare_torch("cpu")
    loaded = load_model(model, allow_pt2=allow_pt2)
    for title, value in [("Model", model.name), *describe(loaded.facts), ("Speed", measure_speed(loaded))]:
        print(printable(f"{title:<14}{value}"), flush=True)
    if recording:
        print(printable(f"{'Recording':<14}{try_on_demo(loaded, recording)}"))
