"""A process that runs steps, so that a crash, a hang or a fault on the GPU costs one step and not the run."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class StepFailed(Exception):
    """The step raised, or its process died."""


class Worker:
    """Starts its process when needed, and keeps it between steps, since loading JAX takes seconds."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, function: Callable[[], dict[str, Any]], log: Path, seconds: float) -> dict[str, Any]:
        """What the function returns; what it prints is added to `log`. Raises StepFailed or TimeoutError."""
        if not self._process:
            self._start()
        try:
            self._connection.send((function, log))
            has_answered = self._connection.poll(seconds)
            answer = self._connection.recv() if has_answered else TimeoutError()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            answer = StepFailed(f"its process died with status {self._process.exitcode}")
        if isinstance(answer, Exception):
            self.stop()  # after an illegal access, CUDA fails every later call in the process
            raise answer
        return answer

    def stop(self) -> None:
        """Ends the process with all that it started, which frees the GPU's memory."""
        if self._process:
            with suppress(ProcessLookupError):  # it has not made its group yet, or the group has ended
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()


def _serve(connection: Connection) -> None:
    os.setsid()
    with suppress(EOFError):  # the parent has gone
        while True:
            function, log = connection.recv()
            with open(log, "a") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            try:
                answer = function()
            except Exception as error:
                traceback.print_exc()
                answer = StepFailed(f"{type(error).__name__}: {error}".splitlines()[0][:300])
            sys.stdout.flush()
            connection.send(answer)
