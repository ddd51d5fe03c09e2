"""Plumbing that knows nothing of models."""
