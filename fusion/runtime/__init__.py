"""Compiling, interpreting and verifying emitted kernels."""
