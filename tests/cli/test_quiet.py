import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("command", [["verify"], ["emit", "--stage", "asm"]])
@pytest.mark.slow
def test_a_command_that_succeeds_leaves_standard_error_empty(command):
    arguments = [sys.executable, "-m", "fusion", *command, "hlo_fixtures/softmax.hlo"]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
