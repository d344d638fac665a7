"""Every form in which users save a program, read into the IR."""
