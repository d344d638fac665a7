"""Measuring kernels beside XLA's, as `fusion bench` does: timed on a GPU, or counted from a compile for an H100."""
