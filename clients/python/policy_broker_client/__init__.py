"""Everything that talks to a Policy Broker, and the wire format that the broker shares with it."""
