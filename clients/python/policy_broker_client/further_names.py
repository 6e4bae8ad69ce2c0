"""Further outputs that the exporter writes and the Tianshou policy reads. The server gives them no meaning."""

# The continuous action before clipping and scaling, which is what the training library's buffers store.
ACT = "act"
# The masked log-probabilities that actions are drawn from. A network's own `logits` may even be probabilities.
DIST_LOGITS = "dist_logits"
Q_VALUE = "q_value"
IMITATION_LOGITS = "imitation_logits"
TAUS = "taus"
QUANTILES_TAU = "quantiles_tau"
# The entries `taus`, `tau_hats` and `entropies` of FQF's `fractions`.
FRACTIONS = "fractions"
TAU_HATS = "tau_hats"
ENTROPIES = "entropies"
# The halves of an LSTM's memory, in this order, each [agents, layers, units].
HIDDEN = "hidden"
CELL = "cell"
