"""The kernel IR as Triton source. Only this package knows Triton's syntax, and works around its bugs."""
