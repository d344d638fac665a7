"""A scheduled region to Triton source text."""
