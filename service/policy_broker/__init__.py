"""Serves Torch policies to unmodified Unity ML-Agents players."""
