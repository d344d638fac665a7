"""A pad after a region, which is what `jax.grad` makes of a slice before it.

The region is extended over the padding, and its result is masked there. Then the slice and the pad cancel, the code
after the pad can join the kernel, and a loss on `logits[:, :-1]` has the same kernel as one on all the logits.
"""

from collections.abc import Hashable
from dataclasses import replace

from fusion.hlo import opcodes, reducers
from fusion.hlo.indexing import padding_of, padding_text, slice_bounds, slice_text
from fusion.hlo.ir import Instruction
from fusion.hlo.literals import format_scalar
from fusion.hlo.shape import Shape
from fusion.match.boundary import Boundary
from fusion.match.candidate import Candidate
from fusion.match.crops import crop
from fusion.match.operands import Roles, Use, elementwise_uses
from fusion.region.axes import AxisMap, Digit, flatten, overlap
from fusion.region.copies import resized, with_digits
from fusion.region.editing import Editor
from fusion.region.factors import Factors
from fusion.region.moves import depth_of, moved_dimensions, private_digits
from fusion.region.region import Region

_MOST_GROWTH = 2  # the kernel computes the padding too, and throws it away


def with_pad(candidate: Candidate, roles: Roles) -> Candidate:
    """The candidate with the pad that is the only reader of one of its results, if it can take that in."""
    region, graph = candidate.region, roles.graph
    for name, result in zip(candidate.results, region.body.results, strict=True):
        users = [user for user in graph.users[graph.named[name]] if user not in candidate.covered]
        if len(users) != 1 or users[0].opcode != "pad" or graph.named[name] is graph.root:
            continue
        pad, axis_map = users[0], region.map_of(result)
        if pad in graph.claimed or pad in roles.helpers or roles.obstacle(pad) or not region.space.is_full(axis_map):
            continue
        padded = [(axis_map[axis], each) for axis, each in enumerate(padding_of(pad)) if any(each)]
        if len(padded) == 1 and len(padded[0][0]) == 1 and pad.shape.size <= _MOST_GROWTH * result.shape.size:
            (factor,), (low, high, interior) = padded[0]
            extension = _Extension(candidate, factor, low, high)
            if (
                min(low, high) >= 0 == interior
                and extension.is_possible
                and (found := extension.through(pad, name, roles))
            ):
                return found
    return candidate


class _AfterPad(Boundary):
    """The code after the pad. What it reads of the code before the slice, such as a cap's tanh, it recomputes."""

    def inputs_of(self, use: Use) -> list[Use] | None:
        value, roles = use[0], self.roles
        is_full = all(value.shape.size == owned.shape.size for owned in self.owned)
        if (
            use not in self.decided
            and is_full
            and value.opcode in opcodes.ELEMENTWISE
            and roles.is_worth_recomputing(value)
        ):
            return elementwise_uses(*use)
        return super().inputs_of(use)


class _Extension:
    """Takes a candidate and one factor of its axes, and gives the candidate that has `low` and `high` more of it."""

    def __init__(self, candidate: Candidate, factor: Digit, low: int, high: int) -> None:
        self._candidate, self._region, self._factor = candidate, candidate.region, factor
        self._low, self._high, self._longer = low, high, factor._replace(size=low + factor.size + high)
        self._slices = [value for value in self._region.body.instructions if self._moves_the_factor(value)]
        self._cancelled = (
            {
                digit.axis
                for each in self._slices
                for digit in self._region.map_of(each.operands[0])[self._dimension(each)]
            }
            if all(map(self._cancels, self._slices))
            else None
        )

    @property
    def is_possible(self) -> bool:
        region, factor, body = self._region, self._factor, self._region.body
        digits = {digit for axis_map in region.maps.values() for each in axis_map for digit in each}
        top = factor.stride * factor.size
        is_whole = all(factor.stride % d.stride == 0 == d.stride * d.size % top for d in digits if overlap(d, factor))
        counters = [value for value in body.instructions if value.opcode == "iota" and self._has_the_factor(value)]
        is_a_dimension = all(
            (factor,) in region.map_of(v)
            for v in (*body.parameters, *body.results, *counters)
            if self._has_the_factor(v)
        )
        binders = (value for value in body.instructions if value.opcode in opcodes.MOVES and value not in self._slices)
        is_alone = self._cancelled is not None and all(
            self._cancelled.isdisjoint(region.bound_axes(each)) for each in binders
        )
        # The launch that finishes a partial reduction knows nothing of the padding.
        partials = (value for value in body.instructions if region.is_partial(value))
        has_segments = any(
            self._has_the_factor(v) or (region.keeps_columns(v) and not region.is_column_sum(v)) for v in partials
        )
        return (
            is_whole and is_a_dimension and is_alone and not has_segments and not any(map(region.is_crop, body.results))
        )

    def through(self, pad: Instruction, padded_name: str, roles: Roles) -> Candidate | None:
        longer = self._resized()
        padded = longer.body.results[self._candidate.results.index(padded_name)]
        later = [roles.graph.named[name] for name in self._candidate.results]
        after = _AfterPad(roles, lambda use: roles.recomputed_from(*use, longer.space.rows), later)
        after.own(pad, longer.map_of(padded), [(pad.operands[1], ())])
        after.own_epilogue(pad)
        if after.unloadable(after.owned.items()):
            return None
        tail, editor = after.candidate(after.results()), Editor(replace(self._candidate, region=longer))
        originals = {value.name: value for value in self._region.body.instructions}
        names = {result.name: name for result, name in zip(longer.body.results, self._candidate.results, strict=True)}

        def rule(value: Instruction) -> Instruction:
            original, name = originals[value.name], names.get(value.name)
            value = self._extended(editor, value, original)
            if name == padded_name:
                editor.dropped_results.add(name)
                self._append(editor, tail, pad, value)
            elif name and self._has_the_factor(original):
                editor.added_results[name] = self._cropped(editor, value, original)
            return value

        covered = tuple(dict.fromkeys((*self._candidate.covered, *tail.covered)))
        return _without_duplicates(replace(editor.rewritten(rule), covered=covered))

    def _resized(self) -> Region:
        """Every value is longer, and what lies behind a slice that cancels is back on the region's own axis."""
        longer = resized(self._region, Factors(self._region), {self._factor: self._longer.size})

        def returned(digit: Digit) -> tuple[Digit]:
            is_cancelled = digit.axis in (self._cancelled or ())
            return (
                Digit(self._factor.axis, digit.size, digit.stride * self._factor.stride) if is_cancelled else digit,
            )

        for value in longer.body.instructions:
            if original := next((each for each in self._slices if each.name == value.name), None):
                bounds = slice_bounds(value)
                bounds[self._dimension(original)] = (0, self._longer.size, 1)
                value.attributes = {**value.attributes, "slice": slice_text(bounds)}
        return with_digits(longer, returned)

    def _extended(self, editor: Editor[Candidate], value: Instruction, original: Instruction) -> Instruction:
        axis_map, dtype = editor.maps[value.name], value.shape.dtype
        if value.opcode == "slice" and value.shape.dims == value.operands[0].shape.dims:
            return value.operands[0]
        if value.opcode == "parameter" and self._has_the_factor(original):
            axis = self._dimension(original)
            editor.maps[value.name] = (
                *axis_map[:axis],
                private_digits(axis_map, axis, self._factor.size),
                *axis_map[axis + 1 :],
            )
            padding = [(self._low, self._high, 0) if each == axis else (0, 0, 0) for each in range(value.shape.rank)]
            shape, value.shape = value.shape, original.shape
            zero = editor.placed(editor.builder.scalar(dtype, format_scalar(False if dtype == "pred" else 0)), ())
            return editor.placed(editor.builder.add("pad", shape, value, zero, padding=padding_text(padding)), axis_map)
        if value.opcode == "iota" and self._low and self._region.indices_read(original) == (self._factor,):
            return editor.elementwise("subtract", value, editor.splat(dtype, self._low, axis_map))
        if value.opcode == "reduce" and any(
            overlap(digit, self._factor) for digit in self._region.removed_digits(original)
        ):
            terms, start = value.operands
            neutral = editor.splat(
                dtype, reducers.neutral_value(reducers.combiner_of(value), dtype), editor.maps[terms.name]
            )
            value.operands = self._masked(editor, terms, neutral), start
            return editor.moved_to_the_end(value)
        return value

    def _append(self, editor: Editor[Candidate], tail: Candidate, pad: Instruction, padded: Instruction) -> None:
        new: dict[Instruction, Instruction] = {}
        for value in (each for each in tail.region.body.instructions if each.opcode != "tuple"):
            if value.opcode == "pad" and value.name == pad.name:
                fill = editor.arranged(new[value.operands[0]], editor.maps[padded.name])
                new[value] = self._masked(editor, padded, fill)
                new[value].shape = pad.shape
                continue
            copy = new[value] = editor.builder.keep(
                replace(value.rewired(new), name=editor.builder.names.fresh(value.name))
            )
            editor.maps[copy.name] = tail.region.map_of(value)
            if value.opcode == "parameter":
                editor.operand_names[copy.name] = tail.operands[int(value.literal)]
        editor.added_results |= zip(tail.results, map(new.__getitem__, tail.region.body.results), strict=True)

    def _masked(self, editor: Editor[Candidate], value: Instruction, fill: Instruction) -> Instruction:
        along: AxisMap = ((self._longer,),)
        position = editor.placed(
            editor.builder.add("iota", Shape("s32", (self._longer.size,)), iota_dimension="0"), along
        )
        limits = [("GE", self._low)] * bool(self._low) + [("LT", self._low + self._factor.size)] * bool(self._high)
        for direction, limit in limits:
            flags, bound = position.shape.with_dtype("pred"), editor.splat("s32", limit, along)
            is_real = editor.placed(editor.builder.add("compare", flags, position, bound, direction=direction), along)
            spread = editor.arranged(is_real, editor.maps[value.name])
            value = editor.placed(
                editor.builder.add("select", value.shape, spread, value, fill), editor.maps[value.name]
            )
        return value

    def _cropped(self, editor: Editor[Candidate], value: Instruction, original: Instruction) -> Instruction:
        bounds = [(0, size, 1) for size in value.shape.dims]
        bounds[self._dimension(original)] = (self._low, self._low + self._factor.size, 1)
        return crop(editor, value, bounds)

    def _has_the_factor(self, value: Instruction) -> bool:
        return any(overlap(digit, self._factor) for digit in flatten(self._region.map_of(value)))

    def _dimension(self, value: Instruction) -> int:
        return self._region.map_of(value).index((self._factor,))

    def _moves_the_factor(self, value: Instruction) -> bool:
        moved = (digit for axis in moved_dimensions(value) for digit in self._region.map_of(value)[axis])
        return any(overlap(digit, self._factor) for digit in moved)

    def _cancels(self, value: Instruction) -> bool:
        if (
            value.opcode != "slice"
            or (self._factor,) not in self._region.map_of(value)
            or depth_of(self._region.map_of(value))
        ):
            return False
        axis = self._dimension(value)
        return (
            slice_bounds(value)[axis][::2] == (self._low, 1) and value.operands[0].shape.dims[axis] == self._longer.size
        )


def _without_duplicates(candidate: Candidate) -> Candidate:
    """What both the region and the code after the pad compute or load, they now share."""
    editor, seen = Editor(candidate), dict[Hashable, Instruction]()

    def rule(value: Instruction) -> Instruction:
        identity = editor.operand_names.get(value.name, value.literal), tuple(value.callees)
        attributes = tuple(item for item in value.attributes.items() if item[0] != "metadata")
        key = value.opcode, value.shape, value.operands, attributes, identity, editor.maps[value.name]
        return value if value.name in results else seen.setdefault(key, value)

    results = {result.name for result in candidate.region.body.results}
    return editor.rewritten(rule)
