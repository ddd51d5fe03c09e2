"""Deciding whether a compiler's answer is right."""
