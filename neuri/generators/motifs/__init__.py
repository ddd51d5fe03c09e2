"""Motifs: templates of the patterns that optimisers look for."""
