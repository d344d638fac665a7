"""Benchmarks; `python -m benchmarks` runs them. docs/performance.md has the method and the figures."""
