"""Checking a kernel's values against XLA:CPU and float64, as `fusion verify` does. Start at `verify.py`."""
