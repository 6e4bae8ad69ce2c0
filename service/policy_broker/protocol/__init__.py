"""Unity's handshake and observations, decoded. There is no I/O here."""
