"""Making, running and editing jaxprs."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Callable, Sequence
from typing import Any

import jax.extend.core
from jax._src import core
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe

from ._compat import Aval, Jaxpr, constant_folding


def close(jaxpr: Any, consts: Sequence[Any] = ()) -> Jaxpr:
    """Attach constants to a jaxpr that takes them as its first inputs."""
    return jax.extend.core.ClosedJaxpr(jaxpr, list(consts))


def as_closed(jaxpr: Any) -> Jaxpr:
    """The jaxpr in a primitive's parameter, whether or not that was closed."""
    return jaxpr if hasattr(jaxpr, "consts") else pe.close_jaxpr(jaxpr)


def evaluate(jaxpr: Jaxpr, *args: Any, inline: bool = False) -> list[Any]:
    """Bind a jaxpr's equations in turn; inlined, they take the caller's source line."""
    return core.eval_jaxpr(
        jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=not inline
    )


def apply_equation(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Bind one equation's primitive to other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def stage(
    fn: Callable[..., Sequence[Any]],
    avals: Sequence[Aval],
    debug_info: Any = None,
) -> tuple[Any, list[Any]]:
    """Trace a function of flat arguments, giving an open jaxpr and its constants."""
    if debug_info is None:
        debug_info = core.DebugInfo("quax", "<quax>", None, None)
    wrapped = lu.wrap_init(lambda *args: list(fn(*args)), debug_info=debug_info)
    with constant_folding(False):
        jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, list(consts)


def hoist_constants(jaxpr: Any) -> Jaxpr:
    """An open jaxpr from `stage`, taking its constants as its first inputs."""
    return pe.close_jaxpr(pe.convert_constvars_jaxpr(jaxpr))


def prefix(jaxpr: Jaxpr, count: int, outvars: Sequence[Any]) -> Jaxpr:
    """A jaxpr's first `count` equations, returning these variables."""
    debug_info = jaxpr.jaxpr.debug_info.with_unknown_names()
    eqns = jaxpr.jaxpr.eqns[:count]
    return close(jaxpr.jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=debug_info))


def with_equations(jaxpr: Any, eqns: Sequence[Any]) -> Any:
    """A jaxpr, closed or not, with other equations for the same variables."""
    if getattr(jaxpr, "jaxpr", jaxpr) is jaxpr:
        return jaxpr.replace(eqns=list(eqns))
    return close(jaxpr.jaxpr.replace(eqns=list(eqns)), jaxpr.consts)


def keeping_results(jaxpr: Jaxpr, kept: Sequence[bool]) -> Jaxpr:
    """A jaxpr with the same inputs, and only what these of its results need."""
    pruned, _ = pe.dce_jaxpr(jaxpr.jaxpr, list(kept), instantiate=True)
    return pruned if hasattr(pruned, "consts") else close(pruned, jaxpr.consts)
