"""Graph rewrites. Each returns a new module or computation."""
