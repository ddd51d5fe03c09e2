"""Work on one model."""
