"""The files in which a case is saved."""
