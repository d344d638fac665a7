"""Finding diamonds and growing them into regions."""
