"""The IR, and reading, checking and printing XLA's HLO text."""
