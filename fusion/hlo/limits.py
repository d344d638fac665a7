"""How large an input may be. docs/commands.md lists these beside the sizes of real programs."""

MOST_BYTES = 256 * 2**20  # of a file, once decompressed
MOST_INSTRUCTIONS = 1_000_000  # as written, and again after inlining
MOST_NESTING = 100  # of tuple shapes, and of instructions written inside one another
MOST_BRACKETS = 10_000  # open at once, in a constant or an attribute
MOST_RANK = 64
MOST_ELEMENTS = 2**63 - 1  # of an array
MOST_TUPLE_LEAVES = 100_000  # of a shape that is inferred, not written
