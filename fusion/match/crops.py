"""Slices of a region's results: the kernel stores only what they keep."""

from collections.abc import Sequence
from dataclasses import replace

from fusion.hlo.indexing import slice_bounds, slice_text
from fusion.hlo.ir import Instruction
from fusion.match.candidate import Candidate
from fusion.match.operands import Roles
from fusion.region.editing import Editor
from fusion.region.moves import private_digits

_MOST_CROPS = 8


def with_crops(candidate: Candidate, roles: Roles) -> Candidate:
    """Where only slices read a full-size result, as in the gradient of a concatenation, they become the results."""
    region = candidate.region
    graph = roles.graph
    sliced = {}
    for name, result in zip(candidate.results, region.body.results, strict=True):
        value = graph.named[name]
        users = [user for user in graph.users[value] if user not in candidate.covered]
        are_slices = all(user.opcode == "slice" and roles.is_free(user) for user in users)
        are_few = 0 < len(users) <= _MOST_CROPS and sum(user.shape.size for user in users) <= value.shape.size
        if region.space.is_full(region.map_of(result)) and value is not graph.root and are_slices and are_few:
            sliced[result.name] = name, users
    if not sliced:
        return candidate
    editor = Editor(candidate)
    covered = list(candidate.covered)

    def rule(value: Instruction) -> Instruction:
        name, users = sliced.get(value.name, ("", []))
        for user in users:
            steps = [user, *_rounding_after(user, roles)]
            stored = crop(editor, editor.convert(value, steps[-1].shape.dtype), slice_bounds(user))
            stored.shape = steps[-1].shape
            editor.added_results[steps[-1].name] = stored
            covered.extend(steps)
            editor.dropped_results.add(name)
        return value

    return replace(editor.rewritten(rule), covered=tuple(covered))


def crop(editor: Editor[Candidate], value: Instruction, bounds: Sequence[tuple[int, int, int]]) -> Instruction:
    outer = editor.maps[value.name]
    dims = tuple(len(range(*each)) for each in bounds)
    is_whole = [size == whole for size, whole in zip(dims, value.shape.dims, strict=True)]
    own = tuple(outer[axis] if is_whole[axis] else private_digits(outer, axis, size) for axis, size in enumerate(dims))
    return editor.placed(
        editor.builder.add("slice", replace(value.shape, dims=dims), value, slice=slice_text(bounds)), own
    )


def _rounding_after(piece: Instruction, roles: Roles) -> list[Instruction]:
    """The `convert` that is its only reader."""
    users = list(roles.graph.users[piece])
    is_rounded = len(users) == 1 and users[0].opcode == "convert" and piece is not roles.graph.root
    return users if is_rounded and roles.is_available(users[0]) and users[0].shape.bytes < piece.shape.bytes else []
