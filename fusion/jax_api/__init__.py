"""The way in from JAX, and the way back out as custom calls."""
