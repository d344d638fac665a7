"""Running an emitted kernel: launching it on a GPU, interpreting it on the CPU, or only compiling it."""
