"""What a graph from ML-Agents' own trainers shows of the settings that it was trained with."""

from policy_broker.compiler.sampling import Gaussian
from policy_broker.compiler.values import Value, in_order

# Each encoder's convolutions, as (filters, kernel size).
_VISUAL_ENCODERS = {
    "simple": {(16, 8), (32, 4)},
    "nature_cnn": {(32, 8), (64, 4), (64, 3)},
    "match3": {(35, 3), (144, 3)},
    "resnet": {(16, 3), (32, 3)},
}


def trainer_type(gaussian: Gaussian | None) -> str | None:
    """Only SAC squashes its actions. PPO and POCA export the same graph."""
    return "sac" if gaussian is not None and gaussian.is_squashed else None


def visual_encoder(head: Value) -> str | None:
    weights = [value.inputs[1].shape for value in in_order([head]) if value.op == "Conv"]
    convolutions = {(shape[0], shape[-1]) for shape in weights}
    return next((name for name, expected in _VISUAL_ENCODERS.items() if convolutions == expected), None)


def body(head: Value) -> tuple[int, int] | tuple[None, None]:
    """The number and the width of the hidden layers that lead to the head."""
    value = head
    while value.inputs and value.op != "silu":
        value = value.inputs[0]
    widths = []
    while value.op == "silu" and value.inputs[0].op == "linear":
        widths.append(value.shape[-1])
        value = value.inputs[0].inputs[0]
    # After a flattened image, the first of these layers may be the visual encoder.
    return (len(widths), widths[0]) if len(set(widths)) == 1 and value.op != "view" else (None, None)
