"""Making a failing case small."""
