"""A process that runs steps, so that a crash, a hang or a fault on the GPU costs one step and not the run."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
Outcome = Figures | Iterator[Figures]


class StepFailed(Exception):
    """The step raised, or its process died."""


class Worker:
    """Starts its process when needed, and keeps it between steps, since loading JAX takes seconds."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, function: Callable[[], Outcome], log: Path, seconds: float) -> Iterator[Figures]:
        """What the function returns, or each thing that it yields. Raises StepFailed or TimeoutError.

        What it prints is added to `log`.
        """
        deadline = time.monotonic() + seconds
        if not self._process:
            self._start()
        try:
            self._connection.send((function, log))
            while (answer := self._receive(deadline)) is not None:
                if isinstance(answer, Exception):
                    self.stop()  # after an illegal access, CUDA fails every later call in the process
                    raise answer
                yield answer
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            status = self._process.exitcode
            self.stop()
            raise StepFailed(f"its process died with status {status}") from None

    def _receive(self, deadline: float) -> Figures | Exception | None:
        has_answered = self._connection.poll(max(deadline - time.monotonic(), 0))
        return self._connection.recv() if has_answered else TimeoutError()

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
            ending = None
            try:
                outcome = function()
                for figures in outcome if isinstance(outcome, Iterator) else [outcome]:
                    connection.send(figures)
            except Exception as error:
                traceback.print_exc()
                ending = StepFailed(f"{type(error).__name__}: {error}".splitlines()[0][:300])
            sys.stdout.flush()
            connection.send(ending)
