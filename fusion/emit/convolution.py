"""A convolution as Triton functions: an implicit matrix product, then its epilogue."""

import math
from collections.abc import Mapping

from fusion.emit.body import Body, Setting
from fusion.emit.dots import Multiplier
from fusion.emit.frame import Frame, Lanes
from fusion.emit.kernel import Buffer, Config, Launch
from fusion.emit.operations import constant, convert
from fusion.hlo.convolutions import Labelled
from fusion.hlo.shape import Shape
from fusion.region.axes import COLUMN, ROW, Digit, flatten
from fusion.schedule.implicit_gemm import ImplicitGemm
from fusion.schedule.schedule import ceil_div
from fusion.target.products import compute_type

_ZEROS = constant(0.0, "f32", "(ROWS, COLUMNS)")


def convolution_functions(name: str, setting: Setting) -> list[tuple[Launch, list[str]]]:
    """Each launch, with the lines of its function's body. A split sum leaves partials, and uses no atomics."""
    parts, space = setting.schedule.parts, setting.region.space
    function = _Function(name, setting, parts)
    total = function.multiply()
    if parts == 1:
        return [function.finish(total)]
    size, digits = space.rows * space.columns, flatten([(Digit(ROW, space.rows), Digit(COLUMN, space.columns))])
    partials = Buffer(setting.globals.fresh(name, "_partials_ptr"), Shape("f32", (parts, size)))
    function.tile.store(partials, digits, total, function.on_diagonal, f"part * {size}")
    merger = _Function(name, setting, parts=1)
    total = merger.tile.code.define("total", _ZEROS)
    with merger.tile.code.block(f"for part in range({parts})"):
        merger.tile.code.line(f"{total} += {merger.tile.load(partials, digits, f'part * {size}')}")
    return [function.launch(), merger.finish(total)]


class _Function:
    def __init__(self, name: str, setting: Setting, parts: int) -> None:
        self._body, self._setting, self._parts = Body(name, setting), setting, parts
        self._code, self._tiles = self._body.code, setting.schedule.tiles
        self._gemm = gemm = ImplicitGemm(setting.region, setting.schedule.bundle)
        self._convolution, code = gemm.convolution, self._body.code
        self._is_ragged = gemm.convolution.groups % gemm.bundle > 0  # the last bundle has fewer groups
        self._locate_program()
        self._positions = self._coordinates("position", gemm.row_axes, "out")
        columns = code.define("features", f"{self._bundle} * {gemm.columns} + {self._lane}")
        in_columns = [f"({self._lane} < {gemm.columns})"] * bool(gemm.columns % max(t.columns for t in self._tiles))
        in_columns += [f"({columns} < {setting.region.space.columns})"] * self._is_ragged
        in_rows = f"(position < {gemm.rows})" if gemm.rows % max(tile.rows for tile in self._tiles) else ""
        rows, self.on_diagonal = "position", ""
        if gemm.grouped_label == "b" and gemm.bundle > 1:
            within = self._positions | {"b": f"{self._positions['b']} % {gemm.inputs}"}
            rows = code.define("rows", _offset(within, gemm.row_axes | {"b": gemm.inputs}))
            self.on_diagonal = f"({self._positions['b']} // {gemm.inputs} == {self._lane} // {gemm.outputs})"
        lanes = {ROW: Lanes(rows, "ROWS", in_rows), COLUMN: Lanes(columns, "COLUMNS", " & ".join(in_columns))}
        self.tile = Frame(self._body, lanes)

    def multiply(self) -> str:
        gemm, code = self._gemm, self._code
        first, last = "0", str(gemm.depth)
        if self._parts > 1:
            step = max(tile.depth for tile in self._tiles)
            chunk = ceil_div(gemm.depth, self._parts * step) * step
            first = code.define("first", f"part * {chunk}")
            last = code.define("last", f"tl.minimum({first} + {chunk}, {gemm.depth})")
        total = self._sum(f"range({first}, {last}, DEPTH)")
        if gemm.grouped_label == "f" and gemm.bundle > 1:
            # Zero times infinity is NaN, so a value that is not finite has reached the other groups of its bundle.
            with code.block(f'if tl.min((tl.abs({total}) < float("inf")).to(tl.int32)) == 0'):
                group = code.identifiers.fresh("group")
                with code.block(f"for {group} in range({gemm.bundle})"):
                    alone = self._sum(f"tl.range({first}, {last}, DEPTH, num_stages=1)", group)
                    code.line(f"{total} = tl.where({self._lane} // {gemm.outputs} == {group}, {alone}, {total})")
        return total

    def finish(self, total: str) -> tuple[Launch, list[str]]:
        instruction = self._gemm.instruction
        rounded = convert(total, "f32", instruction.shape.dtype)
        self.tile.variables[instruction] = self._code.named(instruction.name, rounded)
        for result in self._setting.region.body.results:
            self.tile.store_result(result, self.on_diagonal)
        return self.launch()

    def launch(self) -> tuple[Launch, list[str]]:
        gemm, tiles = self._gemm, self._tiles if self._parts == self._setting.schedule.parts else self._tiles[:1]
        sharing = gemm.bundles * self._parts
        return self._body.finished(
            Config(tile, sharing * ceil_div(gemm.rows, tile.rows) * ceil_div(gemm.columns, tile.columns))
            for tile in tiles
        )

    def _locate_program(self) -> None:
        """Programs that read the same stretch of the lhs are neighbours, so that the cache serves all but one."""
        gemm, code = self._gemm, self._code
        code.line("program = tl.program_id(0)" + (".to(tl.int64)" if self._setting.schedule.wide_offsets else ""))
        across = code.define("across", f"({gemm.columns} + COLUMNS - 1) // COLUMNS")
        down = code.define("down", f"({gemm.rows} + ROWS - 1) // ROWS")
        self._lane = code.define("lane", f"program % {across} * COLUMNS + tl.arange(0, COLUMNS)[None, :]")
        self._bundle = code.define("bundle", f"program // {across} % {gemm.bundles}")
        code.line(f"chunk = program // ({across} * {gemm.bundles})")
        code.line(f"position = chunk % {down} * ROWS + tl.arange(0, ROWS)[:, None]")
        if self._parts > 1:
            code.line(f"part = chunk // {down}")

    def _coordinates(self, index: str, sizes: Mapping[str, int], name: str) -> dict[str, str]:
        """A flat index as one for each axis."""
        coordinates, below = {}, math.prod(sizes.values())
        for place, (label, size) in enumerate(sizes.items()):
            below //= size
            digit = index + (f" // {below}" if below > 1 else "") + (f" % {size}" if place else "")
            coordinates[label] = self._code.named(f"{name}_{'axis' * label.isdigit()}{label}", digit)
        return coordinates

    def _sum(self, starts: str, only_group: str = "") -> str:
        code, instruction, device = self._code, self._gemm.instruction, self._setting.operations.device
        multiplier, total = Multiplier(device, compute_type(instruction, device)), code.define("total", _ZEROS)
        with code.block(f"for start in {starts}"):
            lanes = "tl.arange(0, DEPTH)" + (".to(tl.int64)" if self._setting.schedule.wide_offsets else "")
            tiles = (
                self._activations(code.define("depth", f"start + {lanes}[None, :]"), only_group),
                self._weights(code.define("depth", f"start + {lanes}[:, None]")),
            )
            lhs, rhs = (
                code.define(operand.name, multiplier.rounded(tile, operand.shape.dtype))
                for tile, operand in zip(tiles, instruction.operands, strict=True)
            )
            code.line(f"{total} = {multiplier.product(lhs, rhs, total)}")
        return total

    def _activations(self, depth: str, only_group: str) -> str:
        gemm, lhs, code = self._gemm, self._convolution.lhs, self._code
        taps, masks = (
            self._coordinates(depth, gemm.summed_axes, "tap"),
            [self.tile.lanes[ROW].mask, self._in_depth(depth)],
        )
        at, grouped = {"b": self._positions["b"], "f": taps["f"]}, gemm.grouped_label
        if only_group:
            masks.append(f"({taps['f']} // {gemm.inputs} == {only_group})")
        if gemm.bundles > 1:
            at[grouped] = code.define("channel", f"{self._bundle} * {gemm.bundle * gemm.inputs} + {at[grouped]}")
            masks += [f"({at[grouped]} < {lhs.size(grouped)})"] * self._is_ragged
        for label, window in self._convolution.windows.items():
            start = _times(self._positions[label], window.stride) + (f" - {window.low}" if window.low else "")
            at[label] = place = code.define("place", f"{start} + {_times(taps[label], window.rhs_dilation)}")
            masks += [f"({place} >= 0)"] * (window.low > 0)
            masks += [f"({place} <= {(lhs.size(label) - 1) * window.lhs_dilation})"] * (window.high > 0)
            if window.lhs_dilation > 1:
                masks.append(f"({place} % {window.lhs_dilation} == 0)")
                at[label] = f"{place} // {window.lhs_dilation}"
        return self._load(0, lhs, at, masks)

    def _weights(self, depth: str) -> str:
        gemm, columns = self._gemm, self.tile.lanes[COLUMN]
        taps, masks = self._coordinates(depth, gemm.summed_axes, "tap"), [columns.mask, self._in_depth(depth)]
        at = {"i": taps["f"], "o": columns.variable}
        if gemm.grouped_label == "f" and gemm.bundle > 1:
            at["i"] += f" % {gemm.inputs}"
            masks.append(f"({taps['f']} // {gemm.inputs} == {self._lane} // {gemm.outputs})")
        for label, window in self._convolution.windows.items():
            at[label] = f"({window.size - 1} - {taps[label]})" if window.is_reversed else taps[label]
        return self._load(1, self._convolution.rhs, at, masks)

    def _in_depth(self, depth: str) -> str:
        return f"({depth} < {self._gemm.depth})" if self._gemm.depth % max(t.depth for t in self._tiles) else ""

    def _load(self, number: int, array: Labelled, at: Mapping[str, str], masks: list[str]) -> str:
        buffer, mask = self._setting.operands[self._gemm.instruction.operands[number]], " & ".join(filter(None, masks))
        offset = self._code.define("offset", _offset(at, {label: array.size(label) for label in array.stored}))
        return self._body.load(buffer, offset, mask, "0.0" if mask else "")


def _times(index: str, factor: int) -> str:
    return index if factor == 1 else f"{index} * {factor}"


def _offset(coordinates: Mapping[str, str], sizes: Mapping[str, int]) -> str:
    """Of an element in an array with these sizes, major to minor."""
    terms, stride = [], math.prod(sizes.values())
    for label, size in sizes.items():
        stride //= size
        terms.append(_times(coordinates[label], stride))
    return " + ".join(terms)
