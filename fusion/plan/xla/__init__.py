"""A small model of XLA:GPU: which fusions it makes of a graph, what they move, and how much scratch they need."""
