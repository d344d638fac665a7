"""One device's share of a region."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion.hlo import opcodes, reducers
from fusion.hlo.builder import Builder
from fusion.hlo.ir import Instruction, integer_list
from fusion.hlo.reducers import combiner_of
from fusion.hlo.shape import Shape
from fusion.jax_api.evaluate import evaluate, fold_locally, reduce_with
from fusion.region.axes import ROW, AxisMap, Digit, Digits, flatten
from fusion.region.factors import Factors
from fusion.region.region import Region
from fusion.runtime.arrays import numpy_dtype
from fusion.schedule.schedule import ceil_div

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
    """Takes and returns arrays in their factors' dimensions."""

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

    def run(self, operands: Sequence[jax.Array], run_kernel: RunKernel) -> list[jax.Array]:
        # An iota along a divided factor starts where the shard does, which only the running device knows.
        positions = [self._positions(self._counted(i)).astype(numpy_dtype(i.shape.dtype)) for i in self._iotas]
        parameters = self._local.body.parameters
        inputs = [x.reshape(p.shape.dims) for x, p in zip([*operands, *positions], parameters, strict=True)]
        if self._suits_a_kernel():
            results = self._run_kernel(inputs, run_kernel)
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
            if across and (self._padded(across) or not is_final(reduce)):
                return False
            # A shard may be left with one row of those that it sums, and so with nothing to fold.
            return not local.is_partial(reduce) or local.reduced_digits(reduce).has_partials(
                local.space, local.summed_rows
            )

        if local.contractions:
            return not any(self._reduced.values())
        reductions = (instruction for instruction in local.body.instructions if instruction.opcode == "reduce")
        return all(factor.axis == ROW for factor in self._sizes) and all(map(suits, reductions))

    def _run_kernel(self, inputs: Sequence[jax.Array], run_kernel: RunKernel) -> list[jax.Array]:
        """A sum over the rows of all devices leaves the kernel unrounded, and is rounded once it is whole."""
        body = self._local.body
        unrounded = [
            result.operands[0] if result.implied_rounding and self._reduced.get(result.operands[0].name) else result
            for result in body.results
        ]
        distinct = list(dict.fromkeys(unrounded))
        builder = Builder(instruction.name for instruction in body.instructions)
        builder.instructions += [instruction for instruction in body.instructions if instruction.opcode != "tuple"]
        outputs = run_kernel(replace(self._local, body=builder.build(body.name, *distinct)), inputs)
        whole = {value: self._combined(value, output) for value, output in zip(distinct, outputs, strict=True)}
        return [whole[v].astype(numpy_dtype(r.shape.dtype)) for v, r in zip(unrounded, body.results, strict=True)]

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
        whole = self._whole
        builder = Builder(self._originals)
        maps: dict[str, AxisMap] = {}
        new: dict[Instruction, Instruction] = {}
        for original in whole.body.instructions:
            if original.opcode == "tuple":
                new[original] = builder.tuple_of([new[operand] for operand in original.operands])
                continue
            copy = new[original] = original.rewired(new)
            axis_map = maps[copy.name] = tuple(map(self._shrunk, whole.map_of(original)))
            copy.shape = replace(copy.shape, dims=tuple(math.prod(d.size for d in digits) for digits in axis_map))
            if original in self._iotas:
                (axis,) = original.integers("iota_dimension")
                number = len(whole.body.parameters) + self._iotas.index(original)
                positions = builder.parameter(number, Shape(copy.shape.dtype, (copy.shape.dims[axis],)), "positions")
                maps[positions.name] = (axis_map[axis],)
                copy.opcode, copy.operands = "broadcast", (positions,)
                copy.attributes = {"dimensions": integer_list([axis])}
            builder.keep(copy)
        body = replace(whole.body, instructions=builder.instructions, root=new[whole.body.root])
        return replace(whole, space=self._factors.shrunk_space(self._sizes), body=body, maps=maps)

    def _shrunk(self, digits: Digits) -> Digits:
        shrunk = (self._factors.shrunk(digit, self._sizes) for digit in digits)
        return flatten([tuple(digit for digit in shrunk if digit.size > 1)])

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
    """The value with the most stays where it is, and XLA moves whatever disagrees with it.

    That is the largest. The largest array of a product may be one that devices share, such as one head of keys.
    """
    shards = math.prod(counts.values())
    if region.contractions:
        return shards, region.space.covers_rows(region.map_of(value)), value.shape.size
    return value.shape.size, shards
