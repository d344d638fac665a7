"""`make gpu-check`: the GPU tests and the benchmarks, as steps that survive failures and time limits."""
