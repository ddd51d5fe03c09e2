"""Framework-free values that every other layer shares."""
