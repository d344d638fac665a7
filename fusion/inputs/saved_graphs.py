"""Choosing one graph from a file that PyTorch/XLA's `XLA_SAVE_TENSORS_FILE` filled. Each step appends to it."""

import logging
import re

from fusion.hlo.excerpt import printable

_LOG = logging.getLogger("fusion")

_BEGIN = "## BEGIN_GRAPH\n"
_REDUCTION = re.compile(r" (?:reduce|batch-norm-training|batch-norm-grad)\(|stablehlo\.(?:reduce|batch_norm_[tg])")


def choose_graph(text: str, name: str) -> str:
    """The graph with the most reductions, at its own line. Text with fewer than two graphs comes back as it is."""
    pieces = text.split(_BEGIN)
    if len(pieces) <= 2:
        return text
    chosen = max(range(1, len(pieces)), key=lambda index: len(_REDUCTION.findall(pieces[index])))
    lines_before = sum(piece.count("\n") + 1 for piece in pieces[:chosen])
    notice = f"reading the graph at {name}:{lines_before + 1}, which has the most reductions of {len(pieces) - 1}"
    _LOG.warning(printable(f"{notice}; save another in its own file to read it"))
    return "\n" * lines_before + pieces[chosen]
