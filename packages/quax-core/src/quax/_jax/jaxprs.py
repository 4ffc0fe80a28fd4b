"""Making, running and editing jaxprs."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax.extend.core
from jax import Array
from jax.typing import ArrayLike

from ._compat import (
    Atom,
    Aval,
    DebugInfo,
    Equation,
    Jaxpr,
    ShapedArray,
    constant_folding,
    core,
    lu,
    pe,
)

T = TypeVar("T")


def close(jaxpr: Jaxpr, consts: Sequence[object] = ()) -> Jaxpr:
    """Attach constants to a jaxpr that takes them as its first inputs."""
    return jax.extend.core.ClosedJaxpr(jaxpr, list(consts))


def as_closed(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr in a primitive's parameter, whether or not that was closed."""
    return jaxpr if hasattr(jaxpr, "consts") else pe.close_jaxpr(jaxpr)


def evaluate(jaxpr: Jaxpr, *args: object, inline: bool = False) -> list[Array]:
    """Bind a jaxpr's equations in turn; inlined, they take the caller's source line."""
    return core.eval_jaxpr(
        jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=not inline
    )


def apply_equation(eqn: Equation, args: Sequence[object]) -> list[Array]:
    """Bind one equation's primitive to other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def stage(
    fn: Callable[..., Sequence[object]],
    avals: Sequence[Aval],
    debug_info: DebugInfo | None = None,
) -> tuple[Jaxpr, list[Array]]:
    """Trace a function of flat arguments, giving an open jaxpr and its constants."""
    if debug_info is None:
        debug_info = core.DebugInfo("quax", "<quax>", None, None)
    wrapped = lu.wrap_init(lambda *args: list(fn(*args)), debug_info=debug_info)
    with constant_folding(False):
        jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, list(consts)


def hoist_constants(jaxpr: Jaxpr) -> Jaxpr:
    """An open jaxpr from `stage`, taking its constants as its first inputs."""
    return pe.close_jaxpr(pe.convert_constvars_jaxpr(jaxpr))


def prefix(jaxpr: Jaxpr, count: int, outvars: Sequence[Atom]) -> Jaxpr:
    """A jaxpr's first `count` equations, returning these variables."""
    debug_info = jaxpr.jaxpr.debug_info.with_unknown_names()
    eqns = jaxpr.jaxpr.eqns[:count]
    return close(jaxpr.jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=debug_info))


def propagate(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    of_array: Callable[[ArrayLike], T],
    of_equation: Callable[[Equation, list[T]], Sequence[T]],
    unknown: T,
) -> list[T]:
    """Follow what is known of a jaxpr's inputs through to its results.

    Args:
        inputs: For its last inputs. Its constants count as the first.
        of_array: What is known of a literal.
        of_equation: What is known of an equation's results, given its operands'.
        unknown: Stands for each variable of which the others say nothing.
    """
    variables = [*jaxpr.constvars, *jaxpr.invars]
    found = dict(zip(reversed(variables), reversed(inputs)))

    def read(atom: Atom) -> T:
        if isinstance(atom, core.Literal):
            return of_array(atom.val)
        return found.get(atom, unknown)

    for eqn in jaxpr.eqns:
        found.update(zip(eqn.outvars, of_equation(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.outvars))


def array_types(atoms: Sequence[Atom]) -> list[ShapedArray]:
    """The types of some of a jaxpr's variables, for code that takes them for arrays."""
    return cast(list[ShapedArray], [atom.aval for atom in atoms])


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Equation]) -> Jaxpr:
    """A jaxpr, closed or not, with other equations for the same variables."""
    if getattr(jaxpr, "jaxpr", jaxpr) is jaxpr:
        return jaxpr.replace(eqns=list(eqns))
    return close(jaxpr.jaxpr.replace(eqns=list(eqns)), jaxpr.consts)


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr with the same inputs and results, and only the steps that those need."""
    return keeping_results(jaxpr, [True] * len(jaxpr.out_avals))


def keeping_results(jaxpr: Jaxpr, kept: Sequence[bool]) -> Jaxpr:
    """A jaxpr with the same inputs, and only what these of its results need."""
    pruned, _ = pe.dce_jaxpr(jaxpr.jaxpr, list(kept), instantiate=True)
    return pruned if hasattr(pruned, "consts") else close(pruned, jaxpr.consts)
