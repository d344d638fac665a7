"""Every use of a private JAX name."""

from typing import Any

import jax.extend.core as jex
from jax._src import core, effects, sharding_impls, source_info_util
from jax._src.interpreters import ad, partial_eval
from jax._src.named_sharding import UnspecifiedValue

_private: Any = core  # for names that only some releases have


def call_primitive(name: str) -> jex.Primitive:
    """A primitive with JAX's own rules for a call of `call_jaxpr`: each transforms the jaxpr and binds it again."""
    if not hasattr(core, "ClosedCallPrimitive"):
        from jax._src.lax import eval_jaxpr

        register: Any = getattr(eval_jaxpr, "register_call_primitive_rules")  # noqa: B009
        register(primitive := jex.Primitive(name))
        return primitive
    # Before 0.11, a call is a subclass with most of its rules built into the traces.
    old: Any = _private.ClosedCallPrimitive(name)
    closed_call, rules = _private.closed_call_p, partial_eval
    old.def_impl(_private.call_impl)
    old.def_effectful_abstract_eval(lambda *avals, call_jaxpr, **_: closed_call.abstract_eval(call_jaxpr=call_jaxpr))
    tables: list[Any] = [core.custom_typechecks, rules.dce_rules, rules.partial_eval_jaxpr_custom_rules]
    for table in tables:
        table[old] = table[closed_call]

    def transpose(cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any) -> None:
        jaxpr = rules.convert_constvars_jaxpr(call_jaxpr.jaxpr)
        ad.call_transpose_fancy(old, cotangents, *call_jaxpr.consts, *args, call_jaxpr=jaxpr, **params)

    ad.fancy_transposes[old] = transpose
    return old  # type: ignore[no-any-return]


def bind_call(primitive: jex.Primitive, traced: jex.ClosedJaxpr, **params: Any) -> list[Any]:
    """Bind a call primitive to a jaxpr with no arguments, whose constants may be tracers."""
    jaxpr = jex.ClosedJaxpr(partial_eval.convert_constvars_jaxpr(traced.jaxpr), ())
    results: list[Any] = primitive.bind(*traced.consts, **primitive.get_bind_params({"call_jaxpr": jaxpr, **params}))
    return results


def without_dead_code(jaxpr: jex.Jaxpr) -> jex.Jaxpr:
    """The same inputs and outputs, and no equation that they do not need."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def touches_references(equation: jex.JaxprEqn) -> bool:
    """Such effects name variables, so the equation cannot be moved into another jaxpr."""
    return any(isinstance(effect, effects.JaxprInputEffect) for effect in equation.effects)


def is_placed(equation: jex.JaxprEqn) -> bool:
    """Whether the user said where it runs, or attached XLA metadata to it."""
    settings = ("compute_type", "compute_on_context_manager", "xla_metadata")
    return any(getattr(equation.ctx, setting, None) for setting in settings)


def constrains_nothing(equation: jex.JaxprEqn) -> bool:
    """Whether a nested `jit` leaves shardings and layouts open."""
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    layouts = (*equation.params["in_layouts"], *equation.params["out_layouts"])
    return all(isinstance(s, UnspecifiedValue) for s in shardings) and not any(layouts)


def is_partitioned(lowering_context: Any) -> bool:
    """Whether XLA will still divide this program among several devices."""
    context = lowering_context.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        return any(size > 1 for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return bool(getattr(context, "num_devices", 1) > 1)


def user_line(equation: jex.JaxprEqn) -> str | None:
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return frame and f"{frame.file_name}:{frame.start_line}"


def hide_from_user_lines(directory: str) -> None:
    source_info_util.register_exclusion(directory)
