"""`fusion COMMAND`."""

import argparse
import gc
import logging
import signal
import sys
import warnings

from absl import app
from absl import logging as absl_logging
from absl.flags import argparse_flags

from fusion.cli import bench, emit, explain, rewrite, support, verify
from fusion.cli.common import BAD_INPUT, COMPILER_ERROR, print_warning
from fusion.cli.files import check_standard_output
from fusion.cli.streams import guard_standard_streams
from fusion.hlo.errors import FusionError, HloError
from fusion.hlo.excerpt import printable
from fusion.plan.faults import Faults

_COMMANDS = {"explain": explain, "rewrite": rewrite, "emit": emit, "verify": verify, "bench": bench, "support": support}


def run() -> None:
    # A large module is millions of long-lived objects, which the collector would otherwise walk again and again.
    gc.set_threshold(2_000_000)
    guard_standard_streams()
    notices = logging.StreamHandler()
    notices.setFormatter(logging.Formatter("fusion: %(message)s"))
    logging.getLogger("fusion").addHandler(notices)
    logging.getLogger("fusion").propagate = False
    absl_logging.set_verbosity(absl_logging.WARNING)  # at absl's default, JAX lists every back end that it lacks
    try:
        app.run(main, flags_parser=parse_arguments)
    except FusionError as error:  # from printing the help
        sys.exit(_refuse(str(error)))
    finally:
        if "triton" not in sys.modules:  # its bindings would report their uncollected objects as leaks
            gc.freeze()  # spares the collections at exit


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="fusion", description="Fuses softmaxes, norms and attention into Triton kernels."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition(": ")[2]
        subparser = commands.add_parser(name, help=summary, description=summary, inherited_absl_flags=None)
        command.add_arguments(subparser)
        subparser.add_argument("--device", help="an architecture or a product, such as gfx942 or h100 (default sm_90)")
        subparser.add_argument("--fast-math", "--fast_math", action="store_true", help="allow an approximate tanh")
        subparser.add_argument("--triton-version", "--triton_version", metavar="X.Y", help="default: the installed one")
        subparser.set_defaults(run=command.run)
    arguments: argparse.Namespace = parser.parse_args(argv[1:])
    return arguments


def main(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_warning(message)
        return _run_command(arguments)


def _run_command(arguments: argparse.Namespace) -> int:
    try:
        if "file" in arguments:
            check_standard_output(arguments.file)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except HloError as error:
        print(f"{error}\n{error.excerpt}".rstrip(), file=sys.stderr)
        return BAD_INPUT
    except FusionError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `fusion emit model.hlo | head`
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under Triton's temporary files
        return _refuse(str(error))
    except Exception as error:
        Faults().report(error, "a step of the command failed", "it has stopped")
        return COMPILER_ERROR
    return status


def _refuse(cause: str) -> int:
    print(printable(f"fusion: {cause}"), file=sys.stderr)
    return BAD_INPUT
