"""What one kernel computes: a body of instructions, each with a map onto named axes."""
