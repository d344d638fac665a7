"""A convolution and its epilogue. The rows are the output's positions, and the columns its features."""

from fusion.hlo.convolutions import Convolution, Labelled
from fusion.hlo.ir import Instruction
from fusion.match.boundary import Boundary
from fusion.match.candidate import Candidate
from fusion.match.epilogue import add_epilogue
from fusion.match.roles import Roles, Use
from fusion.region.axes import COLUMN, DEPTH, ROW, AxisMap, Digits, laid_over


def match_convolution(instruction: Instruction, roles: Roles) -> Candidate:
    convolution = Convolution.of(instruction)
    result, features = convolution.result, convolution.result.size("f")
    order = convolution.lhs.stored.replace("f", "")  # so that neighbouring rows read neighbouring memory
    digits = dict(zip(order, laid_over(ROW, [result.size(label) for label in order]), strict=True))
    (digits["f"],) = laid_over(COLUMN, [features])
    result_map = _map("result", result, digits)
    boundary, operands = Boundary(instruction.shape.size // features, roles), operand_maps(instruction, result_map)
    boundary.decided |= dict.fromkeys(operands)
    boundary.own(instruction, result_map, operands)
    add_epilogue(boundary, instruction)
    return boundary.candidate(boundary.results())


def operand_maps(instruction: Instruction, result_map: AxisMap) -> list[Use]:
    """Only some dimensions are the result's: groups tie what they cut to the features, and windows overlap."""
    convolution = Convolution.of(instruction)
    digits = dict(zip(convolution.result.labels, result_map, strict=True))
    lhs = {"b": digits["b"]} if convolution.batch_groups == 1 else {}
    rhs = {"o": digits["f"]} if convolution.groups == 1 else {}
    if convolution.feature_groups == 1:
        lhs["f"] = rhs["i"] = laid_over(DEPTH, [convolution.rhs.size("i")])[0]
    maps = _map("lhs", convolution.lhs, lhs), _map("rhs", convolution.rhs, rhs)
    return list(zip(instruction.operands, maps, strict=True))


def _map(name: str, array: Labelled, placed: dict[str, Digits]) -> AxisMap:
    """A dimension that is no part of the space gets an axis of its own."""
    return tuple(placed.get(label, *laid_over(f"{name}_{label}", [array.size(label)])) for label in array.labels)
