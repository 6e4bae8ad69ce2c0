"""Turns a model file into a flat Torch program, once, at load.

`files` reads the bytes, and `reading` parses them. `tracing` runs the graph node by node on a probe batch, so that
every shape is observed and none is taken on trust, and applies the rules of `simplifying` and `fusing` as it goes.
`feeds` and `results` tie its two ends to the tensor contract. `program` writes what is left as one straight-line
function.
"""
