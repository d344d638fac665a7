"""What fused, what did not, and why."""
