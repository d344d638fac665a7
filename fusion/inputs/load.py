"""`fusion.load`."""

import os

from fusion.hlo import pasted
from fusion.hlo.errors import HloError
from fusion.hlo.module import Module
from fusion.hlo.parser import parse
from fusion.inputs.dump_folder import choose_module
from fusion.inputs.forms import Form, form_of
from fusion.inputs.mlir_text import mlir_module
from fusion.inputs.reading import STDIN, as_text, display_name, read_bytes
from fusion.inputs.saved_graphs import choose_graph


def load(path: str | os.PathLike[str]) -> Module:
    """Read HLO text, StableHLO or an HLO proto, gzipped or not, from a file, a dump folder or `"-"` (standard input).

    A fault in the content raises HloError, and a file that cannot be read raises FusionError.
    """
    path = os.fspath(path)
    if path != STDIN and os.path.isdir(path):
        path = choose_module(path)
    name = display_name(path)
    hlo, is_converted = _hlo_text(read_bytes(path), name)
    module = parse(hlo, f"{name} (as HLO text)" if is_converted else name)
    module.folder = None if path == STDIN else os.path.dirname(os.path.abspath(path))
    return module


def _hlo_text(data: bytes, name: str) -> tuple[str, bool]:
    """The text, and whether jaxlib made it from another form. HLO text needs none of the imports that this takes."""
    form = form_of(data)
    if form in (Form.PROTO, Form.STABLEHLO_BYTECODE):
        from fusion.inputs.convert import binary_to_hlo_text

        return binary_to_hlo_text(data, form, name), True
    # Web pages hand out no-break spaces. XLA and MLIR escape those in strings, so none here is data.
    text = choose_graph(as_text(data).replace("\N{NO-BREAK SPACE}", " "), name)
    try:
        mlir = None if form is Form.HLO_TEXT else _mlir_in(text, name)
    except HloError as error:
        raise error.quote(text) from None
    if mlir is None:  # the parser says best what is wrong with anything that is not HLO either
        return text, False
    from fusion.inputs.convert import text_to_hlo_text

    return text_to_hlo_text(mlir, text, name), True


def _mlir_in(text: str, name: str) -> str | None:
    """Either language may hold the other in a string or a comment, so the one that starts first counts."""
    if (start := pasted.mlir_start(text)) is None:
        return None
    hlo = pasted.hlo_start(text)
    is_hlo = hlo is not None and not pasted.MLIR_LINE.search(text, 0, hlo)
    return None if is_hlo else mlir_module(text, start, name)
