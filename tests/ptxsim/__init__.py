"""Runs the PTX of a JAX program's Triton kernels on a CPU. README.md says what a clean run shows."""

from .calls import Call, Launch
from .errors import Fault, Unsupported
from .launch import run_launch
from .lowering import Simulation, launches, simulate
from .machine import Counts

__all__ = ["Call", "Counts", "Fault", "Launch", "Simulation", "Unsupported", "launches", "run_launch", "simulate"]
