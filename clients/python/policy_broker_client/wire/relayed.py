"""What a relay adds to Unity's calls, as gRPC metadata, so that a player outlives its connection.

A relay names each player with a random secret and numbers its calls, from 0 for the handshake. The broker answers
a repeat of the last number with the reply that it already gave. A number that does not follow the last, or a secret
that the broker does not know, gets FAILED_PRECONDITION. The relay then repeats the handshake under the number before,
which starts a resumed conversation, and sends the call again with every brain parameter that it has seen.
For a player that reached the relay in mid-run, that handshake is blank.
"""

SESSION_METADATA = "policy-broker-session"
SEQUENCE_METADATA = "policy-broker-sequence"
