"""What can be read off the kernel IR: memory traffic, and whether a result may overwrite an operand."""

from collections.abc import Iterator

from fusion.hlo.ir import post_order
from fusion.kernel.expressions import COLUMNS, Buffer, Load, Variable
from fusion.kernel.ir import Assign, Barrier, For, Launch, LoweredKernel, Phase, Statement, Store, loads_in, walk


def traffic(kernel: LoweredKernel) -> int:
    """Estimated bytes that cross memory for ordinary inputs, in the first configuration.

    Each buffer counts once, and scratch once more. A row that a sweep reads again counts again, although that may
    hit the cache. What programs read in common, such as a norm's weights or attention's keys, is left to the cache.
    """
    total = kernel.bytes_accessed((*kernel.operands, *kernel.results, *kernel.scratch, *kernel.scratch))
    for launch in kernel.launches:
        for phase in _usual_phases(launch.variants[0]):
            loads = (each for statement in walk(phase.body) for each in loads_in(statement))
            total += kernel.bytes_accessed({each.buffer for each in loads if each.is_read_again})
    return total


def may_overwrite(launch: Launch, operand: Buffer, result: Buffer) -> bool:
    """Whether the launch never loads an element of `operand` after storing that element of `result` over it.

    A load is safe if the store that follows it in the same block has the same addresses and is computed from it,
    since each address is stored once. Any other load has to come before all the stores and outside their loops,
    and no other program may be storing into the same row.
    """
    return all(_may_overwrite(list(walk(body)), operand, result, launch.shares_rows) for body in launch.variants)


def _may_overwrite(statements: list[Statement], operand: Buffer, result: Buffer, shares_rows: bool) -> bool:
    order = {id(statement): place for place, statement in enumerate(statements)}
    stores = [each for each in statements if isinstance(each, Store) and each.buffer == result]
    paired = {id(source) for store in stores for source in _loads_behind(store, operand, statements)}
    if not all(_loads_behind(store, operand, statements) for store in stores):
        return False
    first_store = min(
        order[id(statement)]
        for statement in statements
        if statement in stores or (isinstance(statement, For) and any(each in stores for each in walk(statement.body)))
    )
    for statement in statements:
        for each in (each for each in loads_in(statement) if each.buffer == operand and id(statement) not in paired):
            between = statements[order[id(statement)] : first_store]
            # The threads that load a whole block meet in its reduction, which the stores wait for.
            is_ordered = COLUMNS in each.shape or any(isinstance(other, Barrier) for other in between)
            if shares_rows or not between or not is_ordered:
                return False
    return True


def _usual_phases(statements: list[Statement]) -> Iterator[Phase]:
    return (statement for statement in statements if isinstance(statement, Phase) and not statement.is_rare)


def _loads_behind(store: Store, operand: Buffer, statements: list[Statement]) -> list[Statement]:
    """The statements that load `operand` at the store's own addresses, for the value that it stores."""
    definitions = {each.variable: each for each in statements if isinstance(each, Assign)}

    def sources(variable: Variable) -> list[Variable]:
        read = definitions[variable].operands[0].walk() if variable in definitions else ()
        return [each for each in read if isinstance(each, Variable)]

    stored = [each for each in store.operands[1].walk() if isinstance(each, Variable)]
    behind = (definitions[variable] for variable in post_order(stored, sources) if variable in definitions)
    return [
        statement
        for statement in behind
        if isinstance(value := statement.operands[0], Load)
        and (value.buffer, value.operands[0]) == (operand, store.operands[0])
    ]
