"""Making MLIR from other tools into the module that XLA expects: one `main`, and only dialects that it knows."""

import io
import re
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir as _ir
from jax.interpreters.mlir import make_ir_context

from fusion.inputs.forms import MLIR_BYTECODE
from fusion.inputs.mlir_faults import DYNAMIC_TYPE, Refusal, dynamic_shape, missing_dialect
from fusion.inputs.mlir_resources import LEFT_OUT, with_resources_inline

ir: Any = _ir  # JAX re-exports it with a star, which hides its names from mypy

_KNOWN = ("arith", "builtin", "chlo", "func", "mhlo", "quant", "sdy", "shape", "stablehlo", "tensor", "vhlo")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_DIALECT = re.compile(r"[#!]([A-Za-z_]\w*+)[.<]")


def cleaned(source: bytes) -> bytes:
    """The bytecode of the same program. Raises Refusal for what XLA cannot take, and MLIRError if it does not parse."""
    with make_ir_context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        outermost = ir.Module.parse(with_resources_inline(source))
        module = outermost.operation
        while len(inner := _children(module)) == 1 and inner[0].name == "builtin.module":
            module = inner[0]
        for operation in _children(module):
            if _dialect(operation) not in _KNOWN and not operation.regions and not operation.results:
                operation.erase()  # a declaration, such as a vendor's description of its device
        _name_the_entry(module)
        for operation in _walk(module):
            _check(operation)
            _drop_foreign_attributes(operation)
        if not source.startswith(MLIR_BYTECODE):  # whose resources have data that we cannot reach
            _stand_in_for_left_out(module)
        written = io.BytesIO()
        module.write_bytecode(written)
    return written.getvalue()


def _children(operation: Any) -> list[Any]:
    return [child.operation for region in operation.regions for block in region.blocks for child in block.operations]


def _walk(module: Any) -> Iterator[Any]:
    pending = [module]
    while pending:
        yield (operation := pending.pop())
        pending += reversed(_children(operation))


def _dialect(operation: Any) -> str:
    return str(operation.name).partition(".")[0]


def _name_the_entry(module: Any) -> None:
    """The entry is `main`, or else the one function that is public, or else the one that no other calls."""
    functions = {f.attributes["sym_name"].value: f for f in _children(module) if f.name == "func.func"}
    if "main" in functions or not functions:
        return
    names = [name for name, function in functions.items() if _is_public(function)]
    if len(names) != 1:
        called = {
            operation.attributes[key].value
            for operation in _walk(module)
            for key in ("callee", "decomposition")
            if key in operation.attributes
        }
        names = [name for name in names or functions if name not in called]
    if len(names) != 1:
        listed = ", ".join(f"@{name}" for name in (names or [*functions])[:5])
        raise Refusal(f"any of several functions could be the entry ({listed}); rename the one that you mean to @main")
    ir.SymbolTable.set_symbol_name(functions[names[0]], "main")


def _is_public(function: Any) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"


def _check(operation: Any) -> None:
    if _dialect(operation) not in _KNOWN:
        raise Refusal(missing_dialect(_dialect(operation)), operation.name)
    types = [result.type for result in operation.results]
    if operation.name == "func.func":
        types.append(operation.attributes["function_type"].value)
    for written in map(str, types):
        if dialect := _foreign_dialect(written):
            raise Refusal(missing_dialect(dialect), f"{dialect}.")
        if dynamic := DYNAMIC_TYPE.search(written):
            raise Refusal(dynamic_shape(dynamic[0]), dynamic[0])


def _stand_in_for_left_out(module: Any) -> None:
    constants = [operation for operation in _walk(module) if operation.name.endswith(".constant")]
    for number, constant in enumerate(constants):
        value = constant.attributes["value"]
        if not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource<"):
            # The number keeps two of them from being merged as equal.
            strings = {"call_target_name": LEFT_OUT, "backend_config": str(number)}
            attributes = {name: ir.StringAttr.get(text) for name, text in strings.items()}
            with ir.InsertionPoint(constant):
                call = ir.Operation.create("stablehlo.custom_call", [constant.result.type], attributes=attributes)
            constant.result.replace_all_uses_with(call.result)
            constant.erase()


def _foreign_dialect(written: str) -> str | None:
    return next((name for name in _DIALECT.findall(_STRING.sub("", written)) if name not in _KNOWN), None)


def _drop_foreign_attributes(operation: Any) -> None:
    """An operation of a known dialect means the same whatever another dialect notes on it."""
    for name in [operation.attributes[index].name for index in range(len(operation.attributes))]:
        if (kept := _without_foreign(operation.attributes[name])) is None:
            del operation.attributes[name]
        else:
            operation.attributes[name] = kept


def _without_foreign(attribute: Any) -> Any:
    if isinstance(attribute, ir.DictAttr):
        entries = (attribute[index] for index in range(len(attribute)))
        kept = {entry.name: _without_foreign(attribute[entry.name]) for entry in entries}
        return ir.DictAttr.get({name: value for name, value in kept.items() if value is not None})
    if isinstance(attribute, ir.ArrayAttr):
        elements = [_without_foreign(element) for element in attribute]
        return None if any(element is None for element in elements) else ir.ArrayAttr.get(elements)
    if isinstance(attribute, ir.DenseElementsAttr):  # it may be large, and holds only numbers
        return attribute
    return None if _foreign_dialect(str(attribute)) else attribute
