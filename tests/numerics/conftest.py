"""Each test here runs through `fusion.jit` twice: in Triton's interpreter, and from its PTX in the simulator."""

import pytest

from tests.simulated.harness import SCHEDULES, Compiled, Interpreted


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param


@pytest.fixture(params=["interpreted", pytest.param("simulated", marks=pytest.mark.simulated)])
def fused(request, schedule):
    """Takes a function and its arguments, and gives a function that runs its kernels under the schedule."""

    def compile_program(function, *arguments):
        runner = Interpreted if request.param == "interpreted" else Compiled
        program = runner(function, *arguments, schedule=schedule, always_tune=False)
        assert schedule in program.schedules, program.report
        return program

    return compile_program
