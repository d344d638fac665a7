"""One device's share of a region."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion.hlo import dtypes
from fusion.hlo.ir import Instruction, post_order
from fusion.hlo.reducers import combiner_of
from fusion.jax_api.evaluate import fold_locally, reduce_with, value_of
from fusion.jax_api.local_region import Division, LocalRegion
from fusion.jax_api.stages import ExponentialSum, Stages
from fusion.region.axes import ROW, AxisMap, Digit
from fusion.region.factors import Factors
from fusion.region.region import Region
from fusion.target.devices import Device

_ALL_REDUCES: dict[str, Callable[..., jax.Array]] = {"add": lax.psum, "maximum": lax.pmax, "minimum": lax.pmin}


class Launcher(Protocol):
    """What runs a shard's kernels."""

    @property
    def device(self) -> Device: ...

    def run_kernel(self, region: Region, operands: Sequence[jax.Array], kept: Collection[str]) -> list[jax.Array]:
        """`kept` names the operands that a later kernel reads."""

    def report(self, error: Exception) -> None:
        """Takes an error of ours, after which XLA runs the region."""


class Shard:
    """Takes a region and a division of its factors, and computes one device's share of the results.

    Its arrays have a dimension for each factor. Where four devices divide 64 rows, its kernel has 16. Where they divide
    the columns, it runs a kernel for each of its `stages`, and XLA combines the row statistics between them.
    """

    def __init__(self, region: Region, factors: Factors, division: Division, launcher: Launcher) -> None:
        self._whole = region
        self._factors = factors
        self._division = division
        self._launcher = launcher
        self._local = LocalRegion(region, factors, division)
        self._region = self._local.region
        try:
            self._cut = Stages(self._local, launcher.device)
        except Exception as error:
            launcher.report(error)
            self._cut = Stages(self._local, None)
        self.stages = self._cut.kernels  # none if XLA's operations have to run in their place
        self.count = math.prod(division.counts.values())  # of different shards
        self._values: dict[Instruction, jax.Array] = {}
        self._partials: dict[Instruction, jax.Array] = {}
        self._combinations: dict[Hashable, jax.Array] = {}

    def run(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        body = self._region.body
        arrays = [*operands, *self._local.further_operands()]
        self._values = {p: x.reshape(p.shape.dims) for p, x in zip(body.parameters, arrays, strict=True)}
        for index, stage in enumerate(self.stages):
            kept = {value.name for later in self.stages[index + 1 :] for value in later.inputs}
            outputs = self._launcher.run_kernel(stage.region, self._computed(stage.inputs), kept)
            for value, output in zip(stage.outputs, outputs, strict=True):
                (self._partials if value.name in self._local.spanning else self._values)[value] = output
        pieces = map(self._factors.of_value, self._whole.body.results)
        results = zip(self._computed(body.results), pieces, strict=True)
        return [x.reshape([self._local.sizes.get(p, p.size) for p in each]) for x, each in results]

    def _computed(self, values: Sequence[Instruction]) -> list[jax.Array]:
        """XLA's operations compute whatever no kernel has."""

        def needs(value: Instruction) -> Sequence[Instruction]:
            if value in self._values:
                return ()
            if form := self._cut.exponential_sums.get(value):
                return *form.shifts, value.operands[1]
            if extremum := self._cut.positions.get(value):
                return extremum, value.operands[1]
            return value.operands[1:] if value in self._partials else value.operands

        for value in post_order(values, needs):
            if value not in self._values:
                # A reduction that a kernel has started stands in for its own operand, which is never computed.
                first = [self._partials[value]] if value in self._partials else []
                inputs = first + [self._values[operand] for operand in value.operands[len(first) :]]
                self._values[value] = value_of(value, inputs, self._fold)
        return [self._values[value] for value in values]

    def _fold(self, value: Instruction, operands: Sequence[jax.Array]) -> jax.Array:
        if extremum := self._cut.positions.get(value):
            return self._first_position(value, extremum)
        if form := self._cut.exponential_sums.get(value):
            partial = self._rescaled(value, form)
        elif value in self._partials:
            partial = self._partials[value]
        elif column := self._cut.picks.get(value):
            partial = self._picked(value, column)
        else:
            partial = fold_locally(value, operands)
        if value.name not in self._local.spanning:
            return partial
        # An argmax has a max of its own, which may be the softmax's over again.
        identity = (value.operands[0], value.dimensions, combiner_of(value)) if value.opcode == "reduce" else value
        if identity not in self._combinations:
            self._combinations[identity] = self._combined(value, partial)
        return self._combinations[identity]

    def _rescaled(self, total: Instruction, form: ExponentialSum) -> jax.Array:
        """A sum that is relative to the shard's own max, times the term that this max really contributes."""
        own_max, relative = (self._by_rows(form.maximum, self._partials[each]) for each in (form.maximum, total))
        gap = own_max
        for shift in form.shifts:
            gap -= self._by_rows(shift, self._values[shift])[:, :1]
        term = (lax.exp if form.opcode == "exponential" else lax.exp2)(gap * form.scale)
        # The term of a max that is not finite says all: 0 for a shard of nothing but -inf, whose relative sum is NaN.
        return _from_rows(jnp.where(jnp.isfinite(own_max), relative * term, term), total, self._region.map_of(total))

    def _first_position(self, position: Instruction, extremum: Instruction) -> jax.Array:
        """Among the shards that hold the row's extremum. A NaN wins."""
        own = self._partials[extremum]
        index = self._partials[position]
        holds_it = (own == self._values[extremum]) | jnp.isnan(own)
        return self._combined(position, jnp.where(holds_it, index, np.array(np.iinfo(index.dtype).max, index.dtype)))

    def _picked(self, total: Instruction, column: Instruction) -> jax.Array:
        """A column of another shard is clipped into this one, where the summand is zero."""
        summand, columns = (self._by_rows(each, self._values[each]) for each in (total.operands[0], column))
        picked = jnp.take_along_axis(summand, columns[:, :1], axis=1, mode="clip")
        return _from_rows(picked, total, self._region.map_of(total))

    def _combined(self, value: Instruction, partial: jax.Array) -> jax.Array:
        combiner = combiner_of(value)
        peers = self._division.peers(self._local.spanning[value.name])
        whole: jax.Array
        if combiner in ("maximum", "minimum") and value.shape.dtype in dtypes.FLOATS:
            whole = _extremum_over_devices(combiner, partial, peers)
        elif collective := _ALL_REDUCES.get(combiner):
            whole = collective(partial, **peers)
        elif value.shape.dtype == "pred":
            count = _ALL_REDUCES["add"]((~partial if combiner == "and" else partial).astype(np.int32), **peers)
            whole = {"and": count == 0, "or": count > 0, "xor": count % 2 == 1}[combiner]
        else:
            whole = reduce_with(combiner, lax.all_gather(partial, **peers), [0])  # JAX has no all-reduce for these
        return whole

    def _by_rows(self, value: Instruction, array: jax.Array) -> jax.Array:
        """As a matrix that has every row, and the columns that the value has."""
        digits, order = _in_order(self._region.map_of(value))
        sizes = []
        repeats = []
        edge = self._region.space.rows
        for digit in [*(digits[place] for place in order if digits[place].axis == ROW), Digit(ROW, 1)]:
            sizes += [1, digit.size]
            repeats += [edge // (digit.stride * digit.size), 1]
            edge = digit.stride
        ordered = array.reshape([digit.size for digit in digits]).transpose(order).reshape(*sizes, -1)
        return jnp.tile(ordered, [*repeats, 1]).reshape(self._region.space.rows, -1)


def _extremum_over_devices(combiner: str, own: jax.Array, peers: Mapping[str, Any]) -> jax.Array:
    """An all-reduce of floats may drop a NaN. So they travel as integers in the same order, where a NaN wins."""
    wide = own if own.dtype == np.float64 else own.astype(np.float32)
    limits = np.iinfo(f"int{8 * wide.dtype.itemsize}")

    def flipped(bits: jax.Array) -> jax.Array:
        """Negative floats count downwards."""
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    winner = limits.max if combiner == "maximum" else limits.min  # each is a NaN, once it is flipped back
    keys = jnp.where(jnp.isnan(wide), winner, flipped(lax.bitcast_convert_type(wide, limits.dtype)))
    return lax.bitcast_convert_type(flipped(_ALL_REDUCES[combiner](keys, **peers)), wide.dtype).astype(own.dtype)


def _from_rows(array: jax.Array, value: Instruction, axis_map: AxisMap) -> jax.Array:
    """One number for each row, in the shape of a value that has this map."""
    digits, order = _in_order(axis_map)
    ordered = array.reshape([digits[place].size for place in order])
    return ordered.transpose(np.argsort(order).tolist()).reshape(value.shape.dims)


def _in_order(axis_map: AxisMap) -> tuple[list[Digit], list[int]]:
    """Its digits, and the order that puts those of the row first and the most significant foremost."""
    digits = [digit for dimension in axis_map for digit in dimension]
    return digits, sorted(range(len(digits)), key=lambda place: (digits[place].axis != ROW, -digits[place].stride))


def precedence(region: Region, value: Instruction, counts: Mapping[Digit, int]) -> tuple[int, ...]:
    """The value with the highest precedence keeps its sharding, and XLA moves any value that disagrees with it.

    That is normally the largest. But a product's largest array may be one that devices share, such as a head of keys.
    """
    shards = math.prod(counts.values())
    if region.contractions:
        return shards, region.space.covers_rows(region.map_of(value)), value.shape.size
    return value.shape.size, shards
