"""Each player's conversation and its policy sessions. Imports neither grpc nor torch."""
