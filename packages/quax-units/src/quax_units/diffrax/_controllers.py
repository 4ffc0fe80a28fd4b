"""Step sizes and tolerances, converted to the units in which diffrax works."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import ω
from jax.typing import ArrayLike

from .._adapt import trees
from .._adapt.traced_labels import label_of, strip
from .._types import PyTree
from .._unit.token import ONE
from ._frame import Ends, Frame, mass_of, replace

# The type of diffrax's placeholder for "use the step size controller's tolerance".
_FROM_CONTROLLER = type(diffrax.Kvaerno3().root_finder.atol)


def bare_controller(
    controller: diffrax.AbstractStepSizeController, frame: Frame, ends: Ends
) -> diffrax.AbstractStepSizeController:
    """A step size controller that holds only magnitudes."""
    if isinstance(controller, diffrax.ConstantStepSize):
        return controller
    if isinstance(controller, diffrax.StepTo):
        return replace(controller, ts=frame.times(controller.ts, "StepTo.ts", ends))
    if isinstance(controller, diffrax.ClipStepSizeController):
        return replace(
            controller,
            controller=bare_controller(controller.controller, frame, ends),
            step_ts=frame.times(controller.step_ts, "step_ts", ends),
            jump_ts=frame.times(controller.jump_ts, "jump_ts", ends),
        )
    if isinstance(controller, diffrax.PIDController):
        pid = replace(
            _with_tolerances(controller, frame, "the controller's"),
            dtmin=frame.duration(controller.dtmin, "dtmin"),
            dtmax=frame.duration(controller.dtmax, "dtmax"),
        )
        return _PerLeafController(pid) if isinstance(pid.atol, _Tolerances) else pid
    frame.require_dimensionless(
        f"we cannot tell which fields of {type(controller).__name__} are times or "
        "tolerances, so a problem that uses it"
    )
    return controller


def bare_solver(solver: diffrax.AbstractSolver, frame: Frame) -> diffrax.AbstractSolver:
    """A solver whose mass matrix, or root finder's tolerances, are magnitudes."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        return replace(solver, solver=bare_solver(solver.solver, frame))
    if (mass := mass_of(solver)) is not None:
        return replace(solver, mass=strip(mass, label_of(mass), "`mass`"))
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    if isinstance(solver.root_finder.atol, _FROM_CONTROLLER):
        return solver
    finder = _with_tolerances(solver.root_finder, frame, "the root finder's")
    return replace(solver, root_finder=finder)


def bare_adjoint(
    adjoint: diffrax.AbstractAdjoint, frame: Frame, ends: Ends
) -> diffrax.AbstractAdjoint:
    """An adjoint whose settings for the backward solve hold only magnitudes."""
    if not isinstance(adjoint, diffrax.BacksolveAdjoint):
        return adjoint
    converters = {
        "adjoint": lambda inner: bare_adjoint(inner, frame, ends),
        "dt0": lambda dt0: frame.duration(dt0, "BacksolveAdjoint's dt0"),
        "solver": lambda solver: bare_solver(solver, frame),
        "stepsize_controller": lambda inner: bare_controller(inner, frame, ends),
    }
    return diffrax.BacksolveAdjoint(
        **{
            name: converters[name](value) if name in converters else value
            for name, value in adjoint.kwargs.items()
        }
    )


def _with_tolerances(owner: Any, frame: Frame, whose: str) -> Any:
    state = frame.state.scaled(1)
    given = trees.broadcast_prefix(
        owner.atol, state.structure.unflatten(state.names), "atol", "y0"
    )
    atol = state.dense(state.structure.unflatten(given), whose + " `atol` for {}")
    leaves = jax.tree.leaves(atol)
    shared = {(id(x), id(label)) for x, label in zip(given, state.labels)}
    single = len(shared) == 1 and jnp.ndim(leaves[0]) == 0
    return replace(
        owner,
        rtol=strip(owner.rtol, ONE, f"{whose} `rtol`"),
        atol=leaves[0] if single else _Tolerances(atol),
    )


class _Tolerances(eqx.Module):
    """An `atol` for each leaf of the state, where diffrax expects one number."""

    tree: PyTree

    def like(self, state: PyTree) -> PyTree:
        """A tolerance for each leaf of the state, or of its extension by adjoints."""
        if jax.tree.structure(state) == jax.tree.structure(self.tree):
            return self.tree
        if isinstance(state, tuple):
            return tuple(map(self.like, state))
        every = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(self.tree)])
        least = jnp.min(every, where=every > 0, initial=jnp.max(every))
        return jax.tree.map(lambda _: least, state)

    def __add__(self, other: Any) -> Any:
        # Root finders write `atol + rtol * ω(y).call(abs)`.
        return ω(jax.tree.map(_add, self.like(other.ω), other.ω))


def _add(atol: ArrayLike, size: jax.Array) -> jax.Array:
    return jnp.asarray(atol, jnp.result_type(size)) + size


class _PerLeafController(diffrax.AbstractAdaptiveStepSizeController):
    """A PID controller with an `atol` for each leaf of the state.

    diffrax's takes one number. So we divide each error by its own tolerance, and call
    it with `rtol=0` and `atol=1`.
    """

    controller: diffrax.PIDController

    def __init__(self, controller: diffrax.PIDController) -> None:
        self.controller = controller

    @property
    def rtol(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.controller.rtol

    @property
    def atol(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.controller.atol

    @property
    def norm(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.controller.norm

    def wrap(self, direction: Any) -> "_PerLeafController":
        return _PerLeafController(self.controller.wrap(direction))

    def init(self, *args: Any, **kwargs: Any) -> Any:
        return self.controller.init(*args, **kwargs)

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: PyTree,
        y1_candidate: PyTree,
        args: PyTree,
        y_error: PyTree,
        error_order: Any,
        controller_state: PyTree,
    ) -> Any:
        def relative(
            atol: ArrayLike, before: jax.Array, after: jax.Array, error: jax.Array
        ) -> jax.Array:
            size = jnp.fmax(jnp.abs(before), jnp.abs(after))
            with jax.numpy_dtype_promotion("standard"):
                return error / _add(atol, self.rtol * size)

        if y_error is not None:
            y_error = jax.tree.map(
                relative, self.atol.like(y0), y0, y1_candidate, y_error
            )
        zeros = jax.tree.map(jnp.zeros_like, y0)
        return replace(self.controller, rtol=0, atol=1).adapt_step_size(
            t0, t1, zeros, zeros, args, y_error, error_order, controller_state
        )
