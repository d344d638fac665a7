"""GPUs, and what Triton computes correctly on each."""
