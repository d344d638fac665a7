"""`fusion.load`."""

import os

from fusion.hlo.ir import Module
from fusion.hlo.parser import parse
from fusion.inputs.dump_folder import choose_module
from fusion.inputs.forms import Form, form_of
from fusion.inputs.reading import STDIN, as_text, display_name, read_bytes


def load(path: str | os.PathLike[str]) -> Module:
    """Read HLO text, StableHLO or an HLO proto, gzipped or not, from a file, a dump folder or `"-"` (standard input).

    A fault in the content raises HloError, and a file that cannot be read raises FusionError.
    """
    path = os.fspath(path)
    if path != STDIN and os.path.isdir(path):
        path = choose_module(path)
    return parse(*_hlo_text(path))


def _hlo_text(path: str) -> tuple[str, str]:
    """The text, and what to call it in messages."""
    data, name = read_bytes(path), display_name(path)
    form = form_of(data)
    if form is None or form is Form.HLO_TEXT:  # the parser says best what is wrong with anything else
        return as_text(data), name
    from fusion.inputs.convert import to_hlo_text  # text needs none of its imports

    return to_hlo_text(data, form, name), f"{name} (as HLO text)"
