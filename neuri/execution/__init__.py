"""Running one case on one back end."""
