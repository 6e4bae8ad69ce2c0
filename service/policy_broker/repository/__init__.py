"""Finding, versioning and loading model files."""
