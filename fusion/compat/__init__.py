"""Adapters to JAX, jaxlib, Triton and NumPy.

Every use of a library's private names is here, and so is what differs between the versions that we support. After an
upgrade, this is the package to read.
"""
