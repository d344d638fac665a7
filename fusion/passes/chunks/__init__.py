"""The rewrite behind `max_intermediate_bytes`: a loop over chunks of rows around values that are too large to store."""
