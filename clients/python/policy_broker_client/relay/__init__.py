"""Runs beside a game, takes Unity's plain local calls to a remote broker, and hides that broker's failures."""
