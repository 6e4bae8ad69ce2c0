"""The operator tables. A file may name the operators in ONNX_OPERATORS and no others."""

from policy_broker.compiler.operators import (
    elementwise,
    fused,
    layers,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)

ONNX_OPERATORS = {
    **elementwise.OPERATORS,
    **shapes.OPERATORS,
    **reductions.OPERATORS,
    **layers.OPERATORS,
    **windows.OPERATORS,
    **resampling.OPERATORS,
    **recurrent.OPERATORS,
    **random.OPERATORS,
}
ALL_OPERATORS = {**ONNX_OPERATORS, **fused.OPERATORS}
