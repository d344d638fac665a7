"""Module-to-module rewrites, and the pipeline that orders them."""
