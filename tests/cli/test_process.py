"""What only a real process shows: terminals, pipes, locales and imports."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from tests.hlo.samples import FIXTURES, HOSTILE_METADATA, diamond, layers

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(FIXTURES.parent), "TERM": "xterm", "NO_COLOR": ""}


def run(*arguments, python=(), environment=(), **options):
    command = [sys.executable, *python, "-m", "fusion", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, env={**ENVIRONMENT, **dict(environment)}, check=False, **options)


def on_terminal(stream, *arguments):
    """What one stream shows on a terminal, which holds a few kB unread; and the finished process."""
    screen, device = pty.openpty()
    process = run(*arguments, **{stream: device})
    os.close(device)
    shown = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    return shown.decode(), process


def test_explain_on_standard_input_imports_neither_jax_nor_triton():
    process = run("explain", "-", python=["-X", "importtime"], input=diamond().encode())
    imported = set(re.findall(r"\| +(\w+)", process.stderr.decode()))
    assert process.returncode == 0 and process.stdout.startswith(b"1 fusion")
    assert "rich" in imported and not imported & {"jax", "jaxlib", "triton", "numpy"}


def test_a_pipe_gets_no_colour_and_survives_any_locale(saved):
    environment = {"FORCE_COLOR": "1", "PYTHONIOENCODING": "ascii"}
    process = run("explain", saved(diamond(metadata=HOSTILE_METADATA)), environment=environment)
    assert process.returncode == 0 and b"\x1b" not in process.stdout and rb"\xe9.py:3" in process.stdout


def test_a_terminal_gets_colour_but_no_escape_from_the_input(saved):
    shown, _ = on_terminal("stdout", "explain", saved(diamond(metadata=HOSTILE_METADATA)))
    assert "\x1b[1m1 fusion" in shown and "\x1b[2J" not in shown and "[bold]" in shown


def test_rewrite_sends_a_terminal_no_escape_from_the_input(saved):
    shown, _ = on_terminal("stdout", "rewrite", saved(diamond(metadata='op_name="\x1b[2J"')))
    assert r'op_name="\x1b[2J"' in shown and "\x1b" not in shown


def test_progress_is_on_the_terminal_and_not_in_the_output(saved):
    shown, process = on_terminal("stderr", "emit", saved(layers(8, 16)))
    assert "emitting" in shown and "2/2" in shown
    assert process.stdout.count(b"import triton\n") == 2 and b"\x1b" not in process.stdout


def test_a_dump_folder_names_its_choice_on_standard_error(saved, tmp_path):
    path = saved(diamond())
    process = run("explain", tmp_path, "--json")
    assert process.stdout.startswith(b"{") and process.stderr.decode() == f"fusion: reading {path}\n"


def test_bad_input_exits_2_with_no_traceback():
    process = run("explain", "-", input=b"")
    assert (
        process.returncode == 2 and process.stderr.startswith(b"<stdin>:1:1: ") and b"Traceback" not in process.stderr
    )


def test_a_reader_that_has_gone_is_no_error_message(saved):
    reader, writer = os.pipe()
    os.close(reader)
    process = run("rewrite", saved(diamond()), stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")
