"""The kernel IR, and the lowering of a schedule to it. Nothing here knows Triton's syntax."""
