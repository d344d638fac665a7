"""One device's share of a region."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion.compat.arrays import numpy_dtype
from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, integer_list
from fusion.hlo.reducers import combiner_of
from fusion.hlo.shape import Shape
from fusion.jax_api.evaluate import evaluate, fold_locally, reduce_with
from fusion.region.axes import ROW, Digit, Digits
from fusion.region.copies import resized
from fusion.region.factors import Factors
from fusion.region.region import Region
from fusion.schedule.tiling import ceil_div

RunKernel = Callable[[Region, Sequence[jax.Array]], list[jax.Array]]

_ALL_REDUCES: dict[str, Callable[..., jax.Array]] = {"add": lax.psum, "maximum": lax.pmax, "minimum": lax.pmin}


class Division(Protocol):
    """How devices divide the factors."""

    @property
    def counts(self) -> Mapping[Digit, int]:
        """The number of shards of each factor that has several."""

    def index(self, factor: Digit) -> jax.Array:
        """Which of them this device has."""

    def peers(self, factors: Sequence[Digit]) -> dict[str, Any]:
        """The arguments of a collective among the devices that differ only in these factors."""


class Shard:
    """Takes a region and a division of its factors, and computes one device's share of the results.

    Its arrays have a dimension for each factor. Where four devices divide 64 rows, its kernel has 16.
    """

    def __init__(self, region: Region, factors: Factors, division: Division) -> None:
        self._whole, self._factors, self._division = region, factors, division
        self._sizes = {factor: ceil_div(factor.size, count) for factor, count in division.counts.items()}
        self._iotas = [i for i in region.body.instructions if i.opcode == "iota" and self._divided(self._counted(i))]
        # By name: the divided factors that a reduction or a product removes.
        self._reduced = {
            i.name: [f for f in factors.of_value(i.operands[0]) if f in self._sizes and f not in factors.of_value(i)]
            for i in region.body.instructions
            if i.opcode == "reduce" or i.opcode in opcodes.PRODUCTS
        }
        self._originals = {instruction.name: instruction for instruction in region.body.instructions}
        self._local = self._local_region()

    @property
    def kernel_region(self) -> Region | None:
        """What this device's kernel computes, or None if XLA's operations have to run in its place."""
        if not self._suits_a_kernel():
            return None
        body = self._local.body
        builder = Builder(instruction.name for instruction in body.instructions)
        builder.instructions += [instruction for instruction in body.instructions if instruction.opcode != "tuple"]
        return Region(builder.build(body.name, *dict.fromkeys(map(self._unrounded, body.results))), self._local.maps)

    def run(self, operands: Sequence[jax.Array], run_kernel: RunKernel) -> list[jax.Array]:
        # An iota along a divided factor starts where the shard does, which only the running device knows.
        positions = [self._positions(self._counted(i)).astype(numpy_dtype(i.shape.dtype)) for i in self._iotas]
        parameters = self._local.body.parameters
        inputs = [x.reshape(p.shape.dims) for x, p in zip([*operands, *positions], parameters, strict=True)]
        if region := self.kernel_region:
            results = self._run_kernel(region, inputs, run_kernel)
        else:
            results = evaluate(self._local.body, inputs, self._fold_across_devices)
        pieces = map(self._factors.of_value, self._whole.body.results)
        return [x.reshape([self._sizes.get(p, p.size) for p in each]) for x, each in zip(results, pieces, strict=True)]

    def _suits_a_kernel(self) -> bool:
        """Whether nothing in the region waits for another device."""
        local, users = self._local, self._local.body.users()

        def is_final(value: Instruction) -> bool:
            return all(u.opcode == "tuple" or (u.implied_rounding and is_final(u)) for u in users[value])

        def suits(reduce: Instruction) -> bool:
            across = self._reduced[reduce.name]
            if across and (self._padded(across) or not is_final(reduce) or any(f.axis != ROW for f in across)):
                return False
            if local.contractions:
                return True
            # A shard may be left with one row of those that it sums, and so with nothing to fold.
            return not local.is_partial(reduce) or local.reduced_digits(reduce).has_partials(
                local.space, local.summed_rows
            )

        if any(self._reduced[contraction.name] for contraction in local.contractions):
            return False
        return all(suits(instruction) for instruction in local.body.instructions if instruction.opcode == "reduce")

    def _run_kernel(self, region: Region, inputs: Sequence[jax.Array], run_kernel: RunKernel) -> list[jax.Array]:
        outputs = zip(region.body.results, run_kernel(region, inputs), strict=True)
        whole = {value: self._combined(value, output) for value, output in outputs}
        return [whole[self._unrounded(r)].astype(numpy_dtype(r.shape.dtype)) for r in self._local.body.results]

    def _unrounded(self, result: Instruction) -> Instruction:
        """A sum over the rows of all devices leaves the kernel unrounded, and is rounded once it is whole."""
        return result.operands[0] if result.implied_rounding and self._reduced.get(result.operands[0].name) else result

    def _fold_across_devices(self, instruction: Instruction, operands: Sequence[jax.Array]) -> jax.Array:
        real, removed = list(operands), self._reduced[instruction.name]
        for number, value in enumerate(self._originals[instruction.name].operands[: len(real)]):
            for axis, digits in enumerate(self._whole.map_of(value)):
                if self._padded([factor for factor in self._divided(digits) if factor in removed]):
                    neutral = np.array(
                        reducers.neutral_value(_combiner(instruction), value.shape.dtype), real[number].dtype
                    )
                    is_real = lax.broadcast_in_dim(self._is_real(digits), real[number].shape, [axis])
                    real[number] = jnp.where(is_real, real[number], neutral)
        return self._combined(instruction, fold_locally(instruction, real))

    def _combined(self, value: Instruction, partial: jax.Array) -> jax.Array:
        if not (factors := self._reduced.get(value.name)):
            return partial
        combiner, peers = _combiner(value), self._division.peers(factors)
        if collective := _ALL_REDUCES.get(combiner):
            return collective(partial, **peers)
        if value.shape.dtype == "pred":
            count = _ALL_REDUCES["add"]((~partial if combiner == "and" else partial).astype(np.int32), **peers)
            return {"and": count == 0, "or": count > 0, "xor": count % 2 == 1}[combiner]
        return reduce_with(combiner, lax.all_gather(partial, **peers), [0])  # JAX has no all-reduce for these

    def _local_region(self) -> Region:
        """The region at a shard's size. It loads the iotas that count along a divided factor."""
        local = resized(self._whole, self._factors, self._sizes)
        builder, maps = Builder(self._originals), dict(local.maps)
        numbers = {iota.name: len(local.body.parameters) + place for place, iota in enumerate(self._iotas)}
        for value in local.body.instructions:
            if value.name in numbers:
                (axis,) = value.integers("iota_dimension")
                shape = Shape(value.shape.dtype, (value.shape.dims[axis],))
                positions = builder.parameter(numbers[value.name], shape, "positions")
                maps[positions.name] = (maps[value.name][axis],)
                value.opcode, value.operands = "broadcast", (positions,)
                value.attributes = {"dimensions": integer_list([axis])}
            builder.keep(value)
        return Region(replace(local.body, instructions=builder.instructions), maps)

    def _counted(self, iota: Instruction) -> Digits:
        return self._whole.map_of(iota)[iota.integers("iota_dimension")[0]]

    def _divided(self, digits: Digits) -> list[Digit]:
        return [piece for piece in self._factors.of_dimension(digits) if piece in self._sizes]

    def _padded(self, factors: Sequence[Digit]) -> bool:
        """XLA pads the last shards of a factor that the devices do not divide evenly."""
        return any(factor.size % self._division.counts[factor] for factor in factors)

    def _coordinates(self, digits: Digits) -> list[tuple[Digit, jax.Array]]:
        """For the local elements of a dimension, their index along each of its factors in the whole array."""
        pieces = self._factors.of_dimension(digits)
        dims = [self._sizes.get(piece, piece.size) for piece in pieces]
        dtype = np.int32 if math.prod(piece.size for piece in pieces) < 2**31 else np.int64
        starts = [self._division.index(p).astype(dtype) * self._sizes[p] if p in self._sizes else 0 for p in pieces]
        return [(p, lax.broadcasted_iota(dtype, dims, axis).ravel() + starts[axis]) for axis, p in enumerate(pieces)]

    def _positions(self, digits: Digits) -> jax.Array:
        (_, positions), *inner = self._coordinates(digits)
        for piece, coordinate in inner:
            positions = positions * piece.size + coordinate
        return positions

    def _is_real(self, digits: Digits) -> jax.Array:
        return jnp.stack([coordinate < piece.size for piece, coordinate in self._coordinates(digits)]).all(axis=0)


def _combiner(instruction: Instruction) -> str:
    return combiner_of(instruction) if instruction.opcode == "reduce" else "add"


def precedence(region: Region, value: Instruction, counts: Mapping[Digit, int]) -> tuple[int, ...]:
    """The value with the highest precedence keeps its sharding, and XLA moves any value that disagrees with it.

    That is normally the largest. But a product's largest array may be one that devices share, such as a head of keys.
    """
    shards = math.prod(counts.values())
    if region.contractions:
        return shards, region.space.covers_rows(region.map_of(value)), value.shape.size
    return value.shape.size, shards
