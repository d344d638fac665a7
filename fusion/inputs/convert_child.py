"""The child process of `convert`: bytes in; HLO text out, or status 1 and XLA's complaint."""

import sys

from fusion.inputs.forms import Form

_MOST_MEMORY = 1500 * 2**20


def main(form: Form) -> int:
    try:
        from fusion.runtime import jaxlib_internals

        _limit_memory()
        convert = jaxlib_internals.proto_to_text if form is Form.PROTO else jaxlib_internals.stablehlo_to_text
        output, status = convert(sys.stdin.buffer.read()), 0
    except MemoryError:
        output, status = f"it takes more than {_MOST_MEMORY // 2**20} MiB of memory, which is the limit", 1
    except Exception as error:  # jaxlib raises several kinds
        output, status = str(error), 1
    sys.stdout.buffer.write(output.encode(errors="replace"))
    return status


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
