"""The child process of `convert`: bytes in; HLO text out, or status 1 and a `Complaint` as JSON."""

import json
import re
import sys
from typing import NamedTuple

from fusion.inputs.forms import Form
from fusion.inputs.mlir_faults import Refusal
from fusion.inputs.mlir_resources import with_elided_constants

_MOST_MEMORY = 1500 * 2**20
_DIAGNOSTIC = re.compile(r'(?:(?<![^ ])-|"-"):(\d+):(\d+): (?:error: )?(.*)|error: (.*)')


class Complaint(NamedTuple):
    message: str
    is_ours: bool = False  # whether the message is already fit for users
    line: int = 0  # in MLIR text, if known
    column: int = 0  # in bytes
    culprit: str = ""  # or else some text at the fault
    is_unparsed: bool = False  # whether the bytes themselves could not be read


def main(form: Form) -> int:
    try:
        from fusion.compat import jaxlib_internals

        _limit_memory()
        convert = jaxlib_internals.proto_to_text if form is Form.PROTO else _mlir_to_text
        sys.stdout.buffer.write(convert(sys.stdin.buffer.read()).encode(errors="replace"))
        return 0
    except MemoryError:
        complaint = Complaint(f"this takes more than {_MOST_MEMORY // 2**20} MiB of memory, which is the limit", True)
    except Refusal as refusal:
        complaint = Complaint(refusal.cause, is_ours=True, culprit=refusal.culprit)
    except Exception as error:  # jaxlib raises several kinds
        complaint = _complaint(str(error))
    print(json.dumps(complaint))
    return 1


def _mlir_to_text(source: bytes) -> str:
    from fusion.compat.jaxlib_internals import stablehlo_to_text

    try:
        return stablehlo_to_text(source)
    except RuntimeError:
        from fusion.inputs.mlir_cleanup import cleaned  # it imports JAX, a second's wait that JAX's own files skip

        return with_elided_constants(stablehlo_to_text(cleaned(source)))


def _complaint(error: str) -> Complaint:
    is_unparsed = "to parse" in error or "to deserialize" in error
    for line in error.splitlines():
        if found := _DIAGNOSTIC.search(line.removeprefix("error: ") if '"-"' in line else line):
            place = (int(found[1]), int(found[2])) if found[1] else (0, 0)
            return Complaint(found[3] or found[4] or "", False, *place, is_unparsed=is_unparsed)
    return Complaint(error.strip().partition("\n")[0], is_unparsed=is_unparsed)


def _limit_memory() -> None:
    if sys.platform == "linux":  # elsewhere the limit is missing or not enforced
        import resource

        with open("/proc/self/statm", "rb") as statistics:
            # Libraries reserve a stack and buffers for each core, which are counted although they are never touched.
            reserved = int(statistics.read().split()[5]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (reserved + _MOST_MEMORY, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    sys.exit(main(Form[sys.argv[1]]))
