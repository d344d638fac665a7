"""Estimates each kernel's time on an H100 from its machine code. docs/performance.md has the method."""
