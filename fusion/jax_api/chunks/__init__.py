"""`max_intermediate_bytes` for a jaxpr. `passes/chunks` plans the loops, and this package builds them."""
