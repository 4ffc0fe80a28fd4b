"""`diffeqsolve`: stock diffrax on magnitudes, with the units checked round it."""

from collections.abc import Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from pint.facets.plain import PlainQuantity

import quax

from .._adapt import trees
from .._adapt.traced_labels import Label, label_of
from .._foreign.read import is_foreign
from .._quantity.adoption import adopted_in
from .._quantity.value import is_quaxified
from .._types import Item, PyTree
from ._controllers import bare_adjoint, bare_controller, bare_solver
from ._frame import Frame, Part, mass_of
from ._outputs import Resumable, bare_event, bare_saveat, solution_in_units
from ._terms import bare_terms, is_langevin

_SAVE_END = diffrax.SaveAt(t1=True)
_CONSTANT_STEPS = diffrax.ConstantStepSize()
_CHECKPOINTS = diffrax.RecursiveCheckpointAdjoint()
_NO_METER = diffrax.NoProgressMeter()


def diffeqsolve(
    terms: PyTree,
    solver: diffrax.AbstractSolver,
    t0: Item,
    t1: Item,
    dt0: Item | None,
    y0: PyTree,
    args: PyTree = None,
    *,
    saveat: diffrax.SaveAt = _SAVE_END,
    stepsize_controller: diffrax.AbstractStepSizeController = _CONSTANT_STEPS,
    adjoint: diffrax.AbstractAdjoint = _CHECKPOINTS,
    event: diffrax.Event | None = None,
    max_steps: int | None = 4096,
    throw: bool = True,
    progress_meter: diffrax.AbstractProgressMeter = _NO_METER,
    solver_state: PyTree = None,
    controller_state: PyTree = None,
    made_jump: ArrayLike | None = None,
) -> diffrax.Solution:
    """`diffrax.diffeqsolve` for times, states and arguments with units.

    The arguments are diffrax's. Vector fields, controls, event conditions and
    `SaveAt.fn` run under `quax.quaxify`, and a rate in any compatible unit is
    converted. An `atol` is a Quantity, or a pytree of them like `y0`. A problem with
    no Quantity among its arguments goes straight to diffrax.

    - The `atol` of an event's root finder is a time or a bare number. It serves for
      both the time, in the unit of `t1`, and the condition, in its own unit.
    - In `steady_state_event`, `atol` is in the state's unit per time, and `rtol` is
      per time.
    - Given an earlier solution's `solver_state` or `controller_state`, the new
      solution is in that one's units.
    - In the underdamped Langevin terms, `gamma` is per time, `u` is a velocity squared,
      and `grad_f` is per position. The velocity comes back in the position's unit over
      that of `t1`.
    - `BacksolveAdjoint`'s variables take the smallest of the state's tolerances.

    Returns:
        diffrax's `Solution`, with times in the unit of `t1` and each leaf of the
        state in its unit in `y0`.

    Raises:
        pint.DimensionalityError: When tracing, if a rate, a time or a tolerance has
            the wrong dimension. It names the leaf of the state and both units.

    Examples:
        >>> import diffrax
        >>> from quax_units import Quantity
        >>> from quax_units.diffrax import diffeqsolve
        >>> term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        >>> t1, dt0 = Quantity(1, "s"), Quantity(50, "ms")
        >>> y0, rate = Quantity(1, "km"), Quantity(1, "1/s")
        >>> sol = diffeqsolve(term, diffrax.Tsit5(), 0, t1, dt0, y0, rate)
        >>> print(f"{sol.ys[-1]:.3f~P}")
        0.368 km
    """
    problem: Any = (terms, solver, t0, t1, dt0, y0, args)
    options = {
        "saveat": saveat,
        "stepsize_controller": stepsize_controller,
        "adjoint": adjoint,
        "event": event,
        "max_steps": max_steps,
        "throw": throw,
        "progress_meter": progress_meter,
        "solver_state": solver_state,
        "controller_state": controller_state,
        "made_jump": made_jump,
    }
    marks = lambda x: quax.is_value(x) or isinstance(x, Resumable) or is_foreign(x)
    found = list(filter(marks, jax.tree.leaves((problem, options), is_leaf=marks)))
    if not found and not is_quaxified():
        return diffrax.diffeqsolve(*problem, **options)
    if any(isinstance(x, PlainQuantity) for x in found):
        raise TypeError(
            "`diffeqsolve` got one of pint's quantities, which JAX cannot trace. Wrap "
            "it as `quax_units.Quantity(pint_quantity)`."
        )
    if any(map(is_foreign, found)):
        problem, options = adopted_in((problem, options))
    return _solve(*problem, options=options)


@eqx.filter_jit
def _solve(
    terms: PyTree,
    solver: diffrax.AbstractSolver,
    t0: Item,
    t1: Item,
    dt0: Item | None,
    y0: PyTree,
    args: PyTree,
    options: dict[str, Any],
) -> diffrax.Solution:
    saveat, controller = options["saveat"], options["stepsize_controller"]
    states = {name: options[name] for name in ("solver_state", "controller_state")}
    args, arg_labels = trees.split(args)
    frame = _frame(terms, solver, (t1, t0, dt0), y0, arg_labels, states)

    y0 = jax.tree.map(jnp.asarray, frame.state.dense(y0, "{}"))
    end = frame.times(t1, "t1")
    ends = frame.times(t0, "t0", [end]), end
    context = {
        "terms": terms,
        "solver": solver,
        "saveat": saveat,
        "stepsize_controller": controller,
    }
    options = options | {
        "saveat": bare_saveat(saveat, frame, ends),
        "stepsize_controller": bare_controller(controller, frame, ends),
        "adjoint": bare_adjoint(options["adjoint"], frame, ends),
        "event": bare_event(options["event"], frame, context),
        **{name: s.state for name, s in states.items() if isinstance(s, Resumable)},
    }
    sol = diffrax.diffeqsolve(
        bare_terms(terms, solver, frame, ends, y0, args),
        bare_solver(solver, frame),
        *ends,
        _first_step(dt0, frame),
        y0,
        args,
        **options,
    )
    return quax.lift(solution_in_units(sol, saveat, frame))


def _frame(
    terms: PyTree,
    solver: diffrax.AbstractSolver,
    times: Sequence[Item | None],
    y0: PyTree,
    arg_labels: list[Label],
    states: dict[str, PyTree],
) -> Frame:
    """Choose the units in which diffrax works."""
    leaves, structure = trees.flatten(y0)
    state = Part._of(structure, trees.paths(y0, "y0"), list(map(label_of, leaves)))
    time = label_of(*(t for t in times if t is not None))
    if is_langevin(terms):
        # Langevin solvers add a velocity times a step to a position themselves.
        position, _ = state.halves("A Langevin term")
        velocity = position.scaled(1, (time, -1))
        state = Part._of(structure, state.names, position.labels + velocity.labels)
    if (mass := mass_of(solver)) is not None and mass.ndim == 2:
        state = state.in_one_unit(
            "which `mass` may mix unless it is a diagonal's vector"
        )
    frame = Frame(time, state, arg_labels)
    for name, saved in states.items():
        if isinstance(saved, Resumable):
            frame = Frame(saved.time, saved.part, arg_labels)
        elif saved is not None:
            frame.require_dimensionless(
                f"this `{name}` did not come from `quax_units.diffrax.diffeqsolve` and "
                "has no record of its units, so the problem"
            )
    return frame


def _first_step(dt0: Item | None, frame: Frame) -> Any:
    if dt0 is None or label_of(dt0) is frame.time:
        return frame.duration(dt0, "dt0")
    # diffrax rounds the number of fixed steps up: conversion must not add one.
    step = frame.duration(dt0, "dt0")
    return step * (1 + 2 * float(jnp.finfo(jnp.result_type(step)).eps))
