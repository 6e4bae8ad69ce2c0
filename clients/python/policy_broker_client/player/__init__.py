"""A simulated Unity player: Unity's side of the conversation, and small scenes to play over it."""
