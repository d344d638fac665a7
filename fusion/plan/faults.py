"""What becomes of an error in our own code: it costs speed and nothing else."""

import traceback
import warnings

from fusion.hlo.errors import FusionError, HloError
from fusion.hlo.ir import post_order
from fusion.match.remarks import Obstacle, RemarkCode


class FusionWarning(RuntimeWarning):
    """The compiler failed on a part of the program, which runs without it."""


class CompilerError(FusionError):
    """What `strict=True` raises in place of that warning."""


class Faults:
    """The errors of one compile. Each is warned about once, however many regions meet it.

    try:
        schedule = choose_schedule(region)
    except Exception as error:
        obstacle = faults.report(error, "the softmax could not be scheduled")
    """

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._known: set[tuple[str, ...]] = set()  # each error's type, and the line that raised it

    def report(self, error: Exception, problem: str, outcome: str = "XLA runs it") -> Obstacle:
        """Warns, or raises if `strict`. Bad input is not our error, and is raised again."""
        if isinstance(error, HloError | FusionWarning | CompilerError):
            raise error
        # Triton wraps an error once for each function that it passes through, and keeps the message innermost.
        errors: list[BaseException] = [error]
        chain = post_order(errors, lambda each: [each.__cause__] if each.__cause__ else [])
        root = next(each for each in chain if type(each).__name__ != "JaxStackTraceBeforeTransformation")
        cause = f"{type(root).__name__}: {root}"
        if self._strict:
            raise CompilerError(f"{problem}: {cause}") from error
        origin = (type(root).__name__, *traceback.format_tb(root.__traceback__, limit=-1))
        if origin not in self._known:
            warnings.warn(f"compiler error: {problem}, so {outcome}: {cause}", FusionWarning, stacklevel=1)
            self._known.add(origin)
        return Obstacle(RemarkCode.COMPILER_ERROR, f"{problem}: {cause}")
