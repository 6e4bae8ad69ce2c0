"""Turns a model file into a flat Torch program, once, at load.

`reading` parses the file. `tracing` runs it node by node on a probe batch, so that every shape is observed and none is
taken on trust, and applies the rules of `simplifying` and `fusing` as it goes. `feeds` and `results` tie the graph's
two ends to the tensor contract. `program` writes what is left as one straight-line function.
"""
