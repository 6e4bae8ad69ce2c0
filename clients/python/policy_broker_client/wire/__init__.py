"""Unity's wire format: steps in, actions out, and side channels."""
