"""Rules that replace arithmetic on float32 by fewer or cheaper operators."""

import math

import torch

from policy_broker.compiler.attention import fuse_attention
from policy_broker.compiler.simplifying import has_one_constant_a_column, last_axis_parts, view_as
from policy_broker.compiler.tracing import Rule, Tracer
from policy_broker.compiler.values import VARIES, Value

_KEEPING_LAYOUT = ("Relu", "LeakyRelu", "Elu", "Tanh", "silu", "MaxPool", "Add")
# Far from where a product with a weight would leave the range of float32.
_LEAST_SCALE = 1e-12
# In deviations. A mean that is further from zero is subtracted first, or the layer would lose digits to it.
_NEAR = 16


def _plain_arithmetic(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("Add" | "Mul" | "Min" | "Max" as op, (constant, x)) if constant.is_constant:
            return tracer.add(op, x, constant)
        case Value("Div", operands):
            return tracer.add("divide", *operands)
        case Value("Pow", (x, Value(number=2))) if x.has_shape_of(value):
            return tracer.add("Mul", x, x)
        case Value("Softmax", (x,), attributes) if x.is_last_axis(attributes.get("axis", -1)):
            return tracer.add("softmax", x, -1)
        case Value("ReduceSum", (x, axes)) if axes.number is not None and x.rank and 0 not in x.shape:
            return tracer.add("sum", x, int(axes.number) % x.rank, keepdim=value.rank == x.rank)
        # ML-Agents' attention subtracts 1 and adds it again, to keep Barracuda from merging two transposes.
        case Value("Add", (Value("Sub", (x, Value(number=1))), Value(number=1))) if x.has_shape_of(value):
            return x
    return None


def _clamps(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("Clip", (x, Value(number=float(low)), Value(number=float(high)))) if x.has_shape_of(value):
            return tracer.add("clamp", x, low, high)
        case Value("Max", (Value("Min", (x, Value(number=float(high)))), Value(number=float(low)))) if (
            low <= high and x.has_shape_of(value)
        ):
            return tracer.add("clamp", x, low, high)
    return None


def _constant_deviation(tracer: Tracer, value: Value) -> Value | None:
    """ML-Agents gives a learned log-deviation the batch's shape by adding it to `mean * 0`."""
    match value:
        case Value("Add", (Value("Mul", (like, Value(number=0))), constant)) if (
            constant.is_constant and like.has_shape_of(value)
        ):
            return tracer.add("expand_as", constant, like)
        case Value("Exp", (Value("expand_as", (constant, like)),)):
            return tracer.add("expand_as", tracer.add("Exp", constant), like)
        case Value("Mul", (x, Value("expand_as", (constant, _)))) if x.has_shape_of(value):
            return tracer.add("Mul", x, constant)
    return None


def _noise(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("RandomNormalLike", (like,), attributes) if (
            attributes.get("mean", 0) == 0 and attributes.get("scale", 1) == 1
        ):
            if like.op == "linear" and like.rank == 2:  # so that the noise does not keep that layer in the program
                return tracer.add("row_noise", like.inputs[0], like.shape[1:])
            return tracer.add("standard_normal", like)
    return None


def _products(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("Mul", (x, Value("Sigmoid", (same,))) | (Value("Sigmoid", (same,)), x)) if x is same:
            return tracer.add("silu", x)
        case Value("divide", (Value("Mul", (small, large)), constant)) if (
            constant.number is not None and small.tensor.numel() < large.tensor.numel()
        ):
            return tracer.add("Mul", tracer.add("divide", small, constant), large)
        case Value("Add", operands):
            for product, addend in (operands, operands[::-1]):
                # A product by one number is left alone: it belongs to the masks that `sampling` looks for.
                if product.op == "Mul" and (product.inputs[1].number is None or is_noise(product.inputs[0])):
                    return tracer.add("multiply_add", addend, *product.inputs)
    return None


def is_noise(value: Value) -> bool:
    return value.op in ("standard_normal", "row_noise")


def _linear_layers(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("MatMul", (x, weight)) if weight.is_constant and weight.rank == 2 and x.rank >= 2:
            return tracer.add("linear", x, weight.tensor.t(), torch.zeros(weight.shape[1]))
        case Value("Gemm", (x, weight, *bias), attributes) if (
            weight.is_constant
            and not attributes.get("transA")
            and {attributes.get(name, 1) for name in ("alpha", "beta")} == {1}
        ):
            rows = weight.tensor if attributes.get("transB") else weight.tensor.t()
            product = tracer.add("linear", x, rows, torch.zeros(len(rows)))
            return tracer.add("Add", product, *bias) if bias else product
        case Value("Add", (Value("linear", (x, weight, bias)), constant)) if has_one_constant_a_column(value):
            return tracer.add("linear", x, weight, bias.tensor + constant.tensor.reshape(-1))
        case Value("Add", (Value("Add", (x, Value("linear") as layer)) as total, constant)) if (
            has_one_constant_a_column(value) and layer.shape[-1] == total.shape[-1]
        ):
            return tracer.add("Add", x, tracer.add("Add", layer, constant.tensor.reshape(-1)))
    return None


def _normalizer(tracer: Tracer, value: Value) -> Value | None:
    """The arithmetic of `clamp((x - mean) / deviation)` moves into the bounds and the next layer's weights."""
    match value:
        case Value("linear", (Value("clamp", (Value("divide", (x, scale)) as scaled, low, high)), weight, bias)) if (
            has_one_constant_a_column(scaled)
            and ((scale.tensor > _LEAST_SCALE) & (scale.tensor < 1 / _LEAST_SCALE)).all()
        ):
            columns = scale.tensor.reshape(-1)
            mean, scaled_weight = torch.zeros(1), weight.tensor / columns
            if x.op == "Sub" and has_one_constant_a_column(x) and (x.inputs[1].tensor.abs() <= columns * _NEAR).all():
                x, mean = x.inputs[0], x.inputs[1].tensor.reshape(-1)
            bounded = tracer.add("clamp_between", x, *(mean + columns * bound.tensor.item() for bound in (low, high)))
            return tracer.add("linear", bounded, scaled_weight, bias.tensor - (scaled_weight * mean).sum(1))
    return None


def fold_action_scale(tracer: Tracer, actions: Value) -> Value:
    """The division of PPO's `clamp(mean + noise * std) / 3` moves into the last layer.

    Not a rule, since the further outputs must first be read from the distribution as it was.
    """
    match actions:
        case Value(
            "divide",
            (
                Value("clamp", (Value("multiply_add", (Value("linear", (x, weight, bias)), noise, std)), low, high)),
                Value(number=float(scale)),
            ),
        ) if scale >= 1 and std.is_constant and actions.rank == x.rank:
            mean = tracer.add("linear", x, weight.tensor / scale, bias.tensor / scale)
            sample = tracer.add("multiply_add", mean, noise, std.tensor / scale)
            return tracer.add("clamp_between", sample, *((bound.tensor / scale).float() for bound in (low, high)))
    return actions


def _shared_features(tracer: Tracer, value: Value) -> Value | None:
    """Features that are repeated for every entity pass through their share of a layer once."""
    if value.op != "linear":
        return None
    joined, weight, bias = value.inputs
    match last_axis_parts(joined):
        case (Value("stretch", (shared, _)), own) if shared.shape[-1] + own.shape[-1] == joined.shape[-1]:
            for_shared, for_own = weight.tensor.split([shared.shape[-1], own.shape[-1]], 1)
            once = tracer.add("linear", shared, for_shared, bias)
            return tracer.add("Add", tracer.add("linear", own, for_own, torch.zeros(len(for_own))), once)
    return None


def _flattened_images(tracer: Tracer, value: Value) -> Value | None:
    """Convolutions leave their channels last. Reordering the next layer's weights saves reordering every batch."""
    match value:
        case Value("linear", (Value("view", (image, shape)) as flat, weight, bias)) if (
            image.rank == 4 and VARIES not in image.shape[1:] and flat.shape[1:] == (math.prod(image.shape[1:]),)
        ):
            source = image
            while source.op in _KEEPING_LAYOUT:
                source = source.inputs[0]
            if source.op == "Conv" and image.shape[1] > 1 and math.prod(image.shape[2:]) > 1:
                reordered = weight.tensor.unflatten(1, image.shape[1:]).permute(0, 2, 3, 1).flatten(1)
                return tracer.add(
                    "linear", tracer.add("view", tracer.add("permute", image, (0, 2, 3, 1)), shape), reordered, bias
                )
    return None


def _mean_along_last_axis(value: Value) -> Value | None:
    """What the value is the mean of."""
    match value:
        case Value("ReduceMean", (x, axes)) if axes.number in (-1, x.rank - 1) and value.rank == x.rank:
            return x
    return None


def _layer_norm(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value(
            "divide",
            (
                Value("Sub", (x, mean)) as centred,
                Value("Sqrt", (Value("Add", (variance, Value(number=float(epsilon)))),)),
            ),
        ) if _mean_along_last_axis(mean) is x and x.has_shape_of(value):
            square = _mean_along_last_axis(variance)
            if square is not None and square.op == "Mul" and square.inputs == (centred, centred):
                return tracer.add("LayerNormalization", x, epsilon=epsilon)
    return None


def _lstm_step(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value(
            "pick",
            (Value("LSTM", (x, weights, recurrences, biases, Value(is_absent=True), hidden, cell), attributes), index),
        ) if (
            x.shape[0] == 1
            and attributes.get("direction", "forward") == "forward"
            and not attributes.get("layout")
            and not hidden.is_absent
            and all(source.is_constant for source in (weights, recurrences, biases))
        ):
            x, hidden, cell = (tracer.add("view", part, (VARIES, part.shape[2])) for part in (x, hidden, cell))
            weight, bias = (
                tracer.add("pick", tracer.add("lstm_layer", weights, recurrences, biases), part) for part in (0, 1)
            )
            gates = tracer.add("linear", tracer.add("Concat", x, hidden, axis=1), weight, bias)
            state = tracer.add("lstm_cell", tracer.add("Sigmoid", gates), cell)
            return view_as(tracer, tracer.add("pick", state, int(index.number == 2)), value)
    return None


def _on_float32(rule: Rule) -> Rule:
    return lambda tracer, value: rule(tracer, value) if value.dtype == torch.float32 and 0 not in value.shape else None


RULES: tuple[Rule, ...] = tuple(
    map(
        _on_float32,
        (
            _plain_arithmetic,
            _clamps,
            _constant_deviation,
            _noise,
            _linear_layers,
            _normalizer,
            _products,
            _shared_features,
            _flattened_images,
            _layer_norm,
            _lstm_step,
            fuse_attention,
        ),
    )
)
