"""Short HLO modules for tests."""

import fusion

_REDUCERS = "".join(
    f"{opcode}_{dtype} {{ a = {dtype}[] parameter(0) b = {dtype}[] parameter(1) ROOT r = {dtype}[] {opcode}(a, b) }}\n"
    for opcode in ("add", "maximum")
    for dtype in ("f32", "bf16", "f16", "f8e5m2", "s32")
)


def module(entry, others=""):
    """`entry` is the body of the entry computation. It may apply reducers such as `add_f32`."""
    return fusion.parse(f"HloModule test\n{_REDUCERS}{others}\nENTRY main {{\n{entry}\n}}")


def named(module):
    return {instruction.name: instruction for instruction in module.entry.instructions}
