"""`make gpu-check`: the GPU tests and then the benchmarks, as steps that survive failures and time limits."""
