"""Named identities that make a chain's kernels cheaper. docs/numerics.md has the condition of each."""
