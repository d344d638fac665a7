"""MLIR's `dense_resource` constants, which XLA refuses. Their data is at the end of the file, or was left out."""

import re

LEFT_OUT = "fusion.left_out"  # the custom call that stands for a constant without data, until it is HLO

_USE = re.compile(rb'dense_resource<("[^"\n]*+"|[^<>\s]++)>')
# The first four bytes of a blob are its alignment.
_BLOB = re.compile(rb'^[ \t]*+("[^"\n]*+"|[\w.$\-]++): "0x\w{8}(\w++)"', re.MULTILINE)
_STAND_IN = re.compile(rf'custom-call\(\), custom_call_target="{re.escape(LEFT_OUT)}"[^\n]*+')


def with_resources_inline(source: bytes) -> bytes:
    """MLIR text with the data of each resource, where the file has it, written at its constant."""
    blobs = dict(_BLOB.findall(source.partition(b"dialect_resources:")[2]))
    return _USE.sub(lambda use: b'dense<"0x%s">' % blobs[use[1]] if use[1] in blobs else use[0], source)


def with_elided_constants(hlo: str) -> str:
    """HLO text with each stand-in as XLA prints a constant whose data it leaves out."""
    return _STAND_IN.sub("constant({...})", hlo)
