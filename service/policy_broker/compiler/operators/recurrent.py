"""LSTM, GRU and RNN over whole sequences. The usual single step of an LSTM is fused elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.operator import Operator

State = tuple[Tensor, ...]
# Takes the input's share of the gates, the state, and the recurrent weight and bias.
Cell = Callable[[Tensor, State, Tensor, Tensor | None], State]

# The interpreter's cost for one step of a sequence, in multiplications that would take as long.
_STEP_OVERHEAD = 2**22


def _unroll(
    cell: Cell,
    usual_activations: Sequence[str],
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
) -> State:
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if activations and list(activations) != list(usual_activations) * len(backwards):
        raise ValueError(f"activations other than {', '.join(usual_activations)} are not supported")
    if layout:
        x, initial = x.transpose(0, 1), [None if part is None else part.transpose(0, 1) for part in initial]
    state_shape = (len(backwards), x.shape[1], recurrences.shape[2])
    starts = [x.new_zeros(state_shape) if part is None else part for part in initial]
    if any(part.shape != state_shape for part in starts):
        raise ValueError(f"its state must be {list(state_shape)}")
    if lengths is not None and (lengths != len(x)).any():
        raise ValueError("sequences of unequal length are not supported")

    sequences, finals = [], []
    for index, is_backward in enumerate(backwards):
        input_bias, recurrent_bias = (None, None) if biases is None else biases[index].chunk(2)
        shares = functional.linear(x, weights[index], input_bias).unbind()
        state = tuple(part[index] for part in starts)
        outputs = []
        for share in reversed(shares) if is_backward else shares:
            state = cell(share, state, recurrences[index], recurrent_bias)
            outputs.append(state[0])
        sequences.append(torch.stack(outputs[::-1] if is_backward else outputs))
        finals.append(state)
    sequence = torch.stack(sequences, 1)
    final = [torch.stack(parts, layout) for parts in zip(*finals, strict=True)]
    return (sequence.permute(2, 0, 1, 3) if layout else sequence, *final)


def _lstm_cell(share: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    hidden, cell = state
    admit, emit, keep, candidate = (share + functional.linear(hidden, weight, bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def lstm(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> State:
    if input_forget or peepholes is not None:
        raise ValueError("peepholes and coupled gates are not supported")
    usual = ("Sigmoid", "Tanh", "Tanh")
    return _unroll(_lstm_cell, usual, x, weights, recurrences, biases, lengths, (hidden, cell), **attributes)


def gru(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> State:
    def cell(share: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
        split = 2 * weight.shape[1]
        recurrent = functional.linear(state[0], weight, bias)
        keep, reset = (share[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
        if linear_before_reset:
            remembered = reset * recurrent[:, split:]
        else:
            remembered = functional.linear(reset * state[0], weight[split:], None if bias is None else bias[split:])
        return (torch.lerp((share[:, split:] + remembered).tanh(), state[0], keep),)

    return _unroll(cell, ("Sigmoid", "Tanh"), x, weights, recurrences, biases, lengths, (hidden,), **attributes)


def rnn(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> State:
    def cell(share: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
        return ((share + functional.linear(state[0], weight, bias)).tanh(),)

    return _unroll(cell, ("Tanh",), x, weights, recurrences, biases, lengths, (hidden,), **attributes)


def _cost(x: Tensor, weights: Tensor, recurrences: Tensor, *_: Any, layout: int = 0, **__: Any) -> Cost:
    gates = x.shape[0] * x.shape[1] * len(weights) * max(weights.shape[1], *recurrences.shape[1:])
    return Cost(gates, gates * (weights.shape[2] + recurrences.shape[2]) + x.shape[layout] * _STEP_OVERHEAD)


OPERATORS = {"GRU": Operator(gru, _cost), "LSTM": Operator(lstm, _cost), "RNN": Operator(rnn, _cost)}
