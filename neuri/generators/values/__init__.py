"""The values of inputs and constants."""
