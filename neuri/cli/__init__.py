"""The commands, and their typed configuration: the only code that knows Hydra."""
