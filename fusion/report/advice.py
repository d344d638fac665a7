"""What a user can change so that a missed diamond fuses."""

from fusion.hlo import dtypes, opcodes
from fusion.hlo.ir import Instruction
from fusion.match.remarks import Missed, Obstacle, RemarkCode
from fusion.target.devices import ARCHITECTURES, SUPPORTED, Device
from fusion.target.support import is_triton_supported_instruction
from fusion.target.table import NOT_CHANNELS_LAST

EARLIER_DUMP = (
    "bring the module from before optimisation: *.before_optimizations.txt in the --xla_dump_to folder, "
    "or jax.jit(f).lower(...).as_text()"
)

_BY_CODE = {
    RemarkCode.UNSUPPORTED_REDUCER: "write it with sum, prod, max, min, all or any, on one array",
    RemarkCode.AXIS_MISMATCH: "if it was meant to go back along the reduced axis, reduce with keepdims=True",
    RemarkCode.STAGED_REDUCTION: "reduce over all the axes in one call, such as x.sum((1, 2))",
    RemarkCode.OUTSIDE_DEPENDENCY: (
        "compute that other operand without this reduction, or apply it after the normalisation"
    ),
    RemarkCode.ANNOTATED: "put the annotation on the normalisation's input or result, not on a step inside it",
    RemarkCode.ALREADY_SPLIT: EARLIER_DUMP,
    RemarkCode.SEGMENTED: "pad the segments to one length, as the rows of an array, and mask the padding",
    RemarkCode.WINDOWED: "if the windows do not overlap, reshape so that each is an axis, and reduce over that",
}
_BY_OPCODE = {
    "opt-barrier": "move the optimization_barrier or the jax.checkpoint boundary out of the normalisation",
    **dict.fromkeys(opcodes.COLLECTIVES, "shard the rows, not the reduced axis, so that each row is on one device"),
    **dict.fromkeys(opcodes.INDEXING, "index or pad the input before the reduction, or the result after it is used"),
}
_FOR_ATTENTION = {
    RemarkCode.USED_ELSEWHERE: "use the scores and the probabilities only between the two dots, and return neither",
    RemarkCode.ANNOTATED: "put the annotation on the queries, keys, values or result, not on a dot",
    RemarkCode.AXIS_MISMATCH: "take the softmax over the keys alone, and contract that same axis in the second dot",
    RemarkCode.OUTSIDE_DEPENDENCY: "compute the values and the mask without the scores or their statistics",
    RemarkCode.UNSUPPORTED_OP: "give both dots operands of one type, f16, bf16 or f32, and no algorithm of their own",
}
_CHANNELS_LAST = "keep the activations channels-last, such as dimension_numbers=('NHWC', 'HWIO', 'NHWC')"
_SHARDING_TARGETS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.")


def advice_for(missed: Missed, device: Device) -> str | None:
    """None where nothing is wrong, or nothing would help."""
    code = missed.obstacle.code
    blocker = missed.obstacle.blocker
    if code == RemarkCode.NOT_PROFITABLE:
        return _for_a_loss(blocker)
    if blocker is None:
        return None
    if missed.instruction.opcode == "convolution":
        return _CHANNELS_LAST if missed.obstacle.reason.endswith(NOT_CHANNELS_LAST) else None
    if code in (RemarkCode.UNSUPPORTED_OP, RemarkCode.UNSUPPORTED_REDUCER):
        return _for_unsupported(blocker, device) or _BY_CODE.get(code)
    return _BY_CODE.get(code)


def attention_advice(obstacle: Obstacle, device: Device) -> str | None:
    """What would let a softmax take in the dots around it."""
    if obstacle.code == RemarkCode.UNSUPPORTED_OP and obstacle.blocker:
        return _for_unsupported(obstacle.blocker, device) or _FOR_ATTENTION[obstacle.code]
    return _FOR_ATTENTION.get(obstacle.code)


def _for_a_loss(edge: Instruction | None) -> str:
    keep = "leave it as it is, since XLA's own kernels run it about as well or better"
    return f"{keep}; a kernel pays only if {edge.name} has to be in memory anyway" if edge else keep


def _for_unsupported(blocker: Instruction, device: Device) -> str | None:
    if blocker.opcode in _BY_OPCODE:
        return _BY_OPCODE[blocker.opcode]
    if blocker.opcode == "custom-call":
        if any(target in blocker.attributes.get("custom_call_target", "") for target in _SHARDING_TARGETS):
            return _BY_CODE[RemarkCode.ANNOTATED]
        return "write that step in jax.numpy, or move it out of the normalisation"
    shapes = [value.shape for value in (blocker, *blocker.operands)]
    if any(shape.dynamic_dims for shape in shapes):
        return "export the program with fixed sizes, or pad to one and mask the padding"
    if any(shape.layout_details for shape in shapes):
        return EARLIER_DUMP
    if any(shape.dtype in dtypes.COMPLEX for shape in shapes):
        return "work on the real and imaginary parts as separate arrays"
    if able := [name for name in SUPPORTED if is_triton_supported_instruction(blocker, _like(device, name))]:
        return f"Triton has this on other GPUs, such as --device {able[0]} ({ARCHITECTURES[able[0]].models[0]})"
    if rare := [shape.dtype for shape in shapes if shape.dtype in dtypes.F8 | dtypes.SUB_BYTE]:
        return f"convert from or to {rare[0]} outside the normalisation"
    return None


def _like(device: Device, name: str) -> Device:
    return Device(name, device.triton_version, device.fast_math)
