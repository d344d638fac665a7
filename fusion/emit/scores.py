"""Attention's first dot."""

from fusion.emit.body import Body
from fusion.emit.dots import Multiplier, padding_of
from fusion.emit.frame import Frame, Lanes, lanes_of
from fusion.emit.operations import constant, convert
from fusion.hlo.ir import Instruction, past_views
from fusion.region.axes import COLUMN, DEPTH, ROW
from fusion.schedule.attention_tiles import depth_of_a_step
from fusion.schedule.key_sweeps import KeySweeps
from fusion.target.products import compute_type


class Scores:
    def __init__(self, body: Body, plan: KeySweeps, rows: Lanes) -> None:
        self._body, self._plan, self._heads, self._rows = body, plan, plan.heads, rows
        heads, device = plan.heads, body.setting.operations.device
        computed, self._query, self._key = compute_type(heads.scores, device), heads.query, heads.key
        narrow = [v.operands[0] for v in map(past_views, (heads.query, heads.key)) if v.opcode == "convert"]
        if computed == "tf32" and [value.shape.dtype for value in narrow] in (["f16"] * 2, ["bf16"] * 2):
            computed, (self._query, self._key) = narrow[0].shape.dtype, narrow  # the same products, twice as fast
        self._multiplier = Multiplier(device, computed)
        self._step = depth_of_a_step(heads, device)
        self._queries = self._tile_of_queries("") if heads.depth <= self._step else ""

    def of(self, columns: Lanes) -> str:
        code, depth = self._body.code, self._heads.depth
        if self._queries:
            total = self._multiplier.product(self._queries, self._tile_of_keys("", columns))
        else:
            total = code.define("scores", constant(0.0, "f32", f"(ROWS, {columns.size})"))
            with code.block(f"for step in range(0, {depth}, {self._step})"):
                operands = self._tile_of_queries("step"), self._tile_of_keys("step", columns)
                code.line(f"{total} = {self._multiplier.product(*operands, total)}")
        return code.named("scores", convert(total, "f32", self._heads.scores.shape.dtype))

    def _tile_of_queries(self, start: str) -> str:
        return self._tile("queries", self._query, {ROW: self._rows, DEPTH: self._depth(start, "[None, :]")})

    def _tile_of_keys(self, start: str, columns: Lanes) -> str:
        return self._tile("keys", self._key, {DEPTH: self._depth(start, "[:, None]"), COLUMN: columns})

    def _depth(self, start: str, orientation: str) -> Lanes:
        limit = self._heads.depth if self._heads.depth % self._step else None
        return lanes_of(self._body.code, "depth", start, str(self._step), orientation, limit)

    def _tile(self, name: str, value: Instruction, lanes: dict[str, Lanes]) -> str:
        frame, spans = Frame(self._body, lanes, self._heads.is_shared), self._plan.spans[value]
        return self._multiplier.operand(name, frame, value, spans, padding_of(frame, value, spans, DEPTH))
