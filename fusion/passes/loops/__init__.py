"""Rewrites that give the body of a loop or a checkpoint all the code of its attention's scores."""
