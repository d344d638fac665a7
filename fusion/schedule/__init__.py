"""Tiles and loops for a region."""
