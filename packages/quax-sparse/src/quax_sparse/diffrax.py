"""A stiff solver for diffrax whose steps and gradients stay sparse."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from ._index.arrays import Linear, PyTree
from ._jacobians.linear import end_to_end, in_pieces, pushforward
from ._jacobians.unstopped import unstopped
from ._solve import mass as masses
from ._solve.operators import solver
from ._storage.construction import Numbers

__all__ = ["Rodas4"]

_Unpack = Callable[[jax.Array], PyTree]
_Field = Callable[[jax.Array, jax.Array], jax.Array]
_Time = float | jax.Array | np.ndarray
_State = tuple[jax.Array, jax.Array] | None
"""With a mass: whether it is singular, and whether this is the first step."""


def _rows(*rows: list[float]) -> np.ndarray:
    return np.array([row + [0.0] * (7 - len(row)) for row in rows])


# RODAS, from Hairer and Wanner, "Solving Ordinary Differential Equations II". With F
# the vector field times the step h, J its Jacobian and u_i = y + sum(a_ij k_j), stage i
# solves (4 M - J) k_i = F(t + c_i h, u_i) + d_i h dF/dt + M sum(C_ij k_j).
_TIMES = np.array([0, 0.386, 0.21, 0.63, 1, 1])
_DRIFTS = np.array([0.25, -0.1043, 0.1035, -0.0362, 0, 0])
_FIFTH = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895]
_STATES = _rows(
    [],
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _FIFTH,
    [*_FIFTH, 1],
)
# fmt: off
_COUPLINGS = _rows(
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054],
)
# The step itself, and the two further terms of the cubic that interpolates it.
_RESULTS = _rows(
    [*_FIFTH, 1, 1],
    [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823,
     1.025137723295662],
    [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386,
     -6.594389125716872],
)
# fmt: on

# A very stiff component can be right at both ends of a long step, and far off between
# them. So a seventh stage, of our own, estimates the cubic's error a share s of the
# way along, from (4 M - J) k = F - M slope. In the middle, that error often vanishes.
_S = 0.3
_TIMES, _DRIFTS = np.append(_TIMES, _S), np.append(_DRIFTS, 0)
_STATES = np.vstack([_STATES, [_S, _S - _S**2, _S**2 - _S**3] @ _RESULTS])
_COUPLINGS = np.vstack([_COUPLINGS, [-1, 2 * _S - 1, 3 * _S**2 - 2 * _S] @ _RESULTS])


class _Cubic(diffrax.AbstractLocalInterpolation):
    """The method's own dense output, of third order."""

    t0: Any
    t1: Any
    y0: PyTree
    y1: PyTree
    p: PyTree
    q: PyTree

    def evaluate(self, t0: _Time, t1: _Time | None = None, left: bool = True) -> PyTree:
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        is_empty = self.t0 == self.t1
        share = (t0 - self.t0) / jnp.where(is_empty, 1, self.t1 - self.t0)

        def leaf(y0: jax.Array, y1: jax.Array, p: jax.Array, q: jax.Array) -> jax.Array:
            s = jnp.where(is_empty, 0, share).astype(y0.dtype)
            return (1 - s) * y0 + s * (y1 + (1 - s) * (p + s * q))

        return jax.tree.map(leaf, self.y0, self.y1, self.p, self.q)


class Rodas4(diffrax.AbstractAdaptiveSolver[_State]):
    """Hairer and Wanner's Rosenbrock method, for stiff ODEs with sparse Jacobians.

    Each step finds the Jacobian from the vector field's program, factorises it once on
    the host, and makes seven solves. There is no nonlinear iteration, so gradients stay
    sparse too. It is L-stable and of order 4; its dense output is of order 3.

    The vector field must be differentiable in the state and in time. Traced indices in
    it are treated as in `SparseLU`. A step is shortened if the Jacobian collapses
    within it, and a fixed step that is not finite gives `RESULTS.nonfinite`.

    Args:
        mass: The constant M in `M y' = f(t, y)`: a `BCOO`, a dense matrix, or the
            vector on a diagonal one. It acts on the state's leaves, laid end to end. If
            it is singular, the problem must have index 1, and a `y0` that violates its
            algebraic equations by over a hundredth is an error at run time. They are
            solved at the start, and after each of the controller's `jump_ts`.

    Examples:
        >>> import diffrax, jax.numpy as jnp
        >>> from quax_sparse.diffrax import Rodas4
        >>> heat = diffrax.ODETerm(lambda t, u, _: 1e4 * jnp.diff(jnp.pad(u, 1), 2))
        >>> solution = diffrax.diffeqsolve(
        ...     heat, Rodas4(), 0.0, 1.0, None, jnp.ones(1000),
        ...     stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        ... )
        >>> print(round(float(solution.ys.mean()), 2))
        0.78
    """

    term_structure: ClassVar[Any] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = _Cubic

    mass: masses.Mass | None

    def __init__(self, mass: Numbers | quax.Value | None = None) -> None:
        self.mass = None if mass is None else masses.checked(mass)

    def order(self, terms: diffrax.AbstractTerm) -> int:
        return 4

    def error_order(self, terms: diffrax.AbstractTerm) -> int:
        return 4

    def init(
        self,
        terms: diffrax.AbstractTerm,
        t0: _Time,
        t1: _Time,
        y0: PyTree,
        args: PyTree,
    ) -> _State:
        _check_terms(terms)
        if self.mass is None:
            return None
        y, unpack = _packed(y0)
        is_singular = masses.is_singular(self._packed_mass(y, unpack)[0], y)
        return is_singular, jnp.array(True)

    def func(
        self, terms: diffrax.AbstractTerm, t0: _Time, y0: PyTree, args: PyTree
    ) -> PyTree:
        """About `y'`, by which diffrax chooses a first step and sees a steady state."""
        if self.mass is None:
            return terms.vf(t0, y0, args)
        rows, largest = masses.lumped(self.mass, y0), abs(self.mass).max()
        rate = lambda f, row: f / jnp.where(row > 0, row, largest).astype(row.dtype)
        divided = lambda f: jax.tree.map(rate, f, rows)
        is_like_state = lambda f: jax.tree.structure(f) == jax.tree.structure(rows)
        return jax.tree.map(divided, terms.vf(t0, y0, args), is_leaf=is_like_state)

    def _packed_mass(self, y: jax.Array, unpack: _Unpack) -> tuple[Linear, jax.Array]:
        """The product of M with a packed state, and the size of each of its rows."""
        mass = self.mass
        if mass is None:
            return lambda k: k, jnp.ones_like(y)

        def both_parts(x: jax.Array, row: jax.Array) -> jax.Array:
            return lax.complex(row, row) if jnp.iscomplexobj(x) else row

        rows = jax.tree.map(both_parts, unpack(y), masses.lumped(mass, unpack(y)))
        times_mass = lambda k: _packed(masses.times(mass, unpack(k)))[0]
        return times_mass, _packed(rows)[0]

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: _Time,
        t1: _Time,
        y0: PyTree,
        args: PyTree,
        solver_state: _State,
        made_jump: bool | jax.Array | np.ndarray,
    ) -> tuple[PyTree, PyTree, dict[str, PyTree], _State, diffrax.RESULTS]:
        y, unpack = _packed(y0)
        field = _field(terms, y0, args, terms.contr(t0, t1))
        times_mass, rows = self._packed_mass(y, unpack)
        t0 = jnp.asarray(t0, jnp.result_type(t0, t1, float))
        h = t1 - t0
        if self.mass is not None:
            assert solver_state is not None
            is_singular, is_start = solver_state
            rate = unstopped(_field(terms, y0, args, terms.contr(0.0, 1.0)), t0, y)
            y = masses.made_consistent(
                partial(rate, t0),
                times_mass,
                rows,
                y,
                is_needed=is_singular & (is_start | made_jump),
                is_start=is_start,
            )
            y0, solver_state = unpack(y), (is_singular, jnp.array(False))

        # If the field has a kink here, the step needs the slopes on its own side.
        after = t0 + jnp.finfo(t0.dtype).eps * lax.stop_gradient(abs(t0) + h)
        heading = jnp.where(rows > 0, lax.stop_gradient(field(t0, y)) / rows, 0)
        beside = y + jnp.finfo(y.dtype).eps * heading
        smooth = unstopped(field, t0, y)
        drift = pushforward(lambda t: smooth(t, y), t0)(after, h.astype(t0.dtype))
        at_start = _stage_matrix(lambda y: smooth(t0, y), times_mass, y)
        solve = solver(at_start, beside, y)
        # A stage at the step's end must not be rounded past a jump that is there.
        times = jnp.where(_TIMES == 1, t1, t0 + h * _TIMES.astype(t0.dtype))

        def stage(ks: jax.Array, row: PyTree) -> tuple[jax.Array, None]:
            i, t, d, a, c = row
            k = solve(field(t, y + _mix(a, ks)) + d * drift + times_mass(_mix(c, ks)))
            return ks.at[i].set(k), None

        weights = (x.astype(y.dtype) for x in (_DRIFTS, _STATES, _COUPLINGS))
        start = jnp.zeros_like(y, shape=(7, len(y)))
        ks, _ = lax.scan(stage, start, (np.arange(7), times, *weights))
        change, p, q = (_mix(row, ks) for row in _RESULTS.astype(y.dtype))
        y1 = unpack(y + change)
        dense = {"y0": y0, "y1": y1, "p": unpack(p), "q": unpack(q)}
        error = jnp.where(abs(ks[5]) > abs(ks[6]), ks[5], ks[6])
        at_end = _stage_matrix(lambda y: smooth(t1, y), times_mass, y)
        matrices = partial(at_start, beside), partial(at_end, y + change)
        error = _unless_overdamped(*matrices, rows, change, ks[6], error)
        result = diffrax.RESULTS.where(
            jnp.isfinite(y + change).all(),
            diffrax.RESULTS.successful,
            diffrax.RESULTS.nonfinite,  # pyright: ignore[reportArgumentType]
        )
        return y1, unpack(error), dense, solver_state, result


def _field(
    terms: diffrax.AbstractTerm, y0: PyTree, args: PyTree, control: PyTree
) -> _Field:
    """The vector field times a step, as a function of the time and the packed state."""
    unpack = _packed(y0)[1]

    def like_state(x: ArrayLike, dx: ArrayLike) -> jax.Array:
        return jnp.broadcast_to(dx, jnp.shape(x)).astype(jnp.result_type(x))

    def field(t: jax.Array, y: jax.Array) -> jax.Array:
        change = terms.vf_prod(t, unpack(y), args, control)
        return _packed(jax.tree.map(like_state, y0, change))[0]

    return field


def _mix(weights: ArrayLike, ks: jax.Array) -> jax.Array:
    return jnp.dot(weights, ks, precision="highest")


def _unless_overdamped(
    at_start: Linear,
    at_end: Linear,
    rows: jax.Array,
    change: jax.Array,
    probe: jax.Array,
    error: jax.Array,
) -> jax.Array:
    """An error estimate that also holds if the Jacobian collapses within the step.

    The estimates are damped by `4 M - J` at the start, and so is the step itself. Where
    that matrix is less than half as large at the end, we take the damping off.
    """
    vectors = lax.stop_gradient(jnp.stack([probe, change]))
    images = [jax.vmap(matrix)(vectors) for matrix in (at_start, at_end)]
    before, after = map(abs, lax.stop_gradient(images))
    after = jnp.maximum(after, 4 * rows * abs(vectors))
    # One entry may pass through zero by chance, but hardly for both vectors at once.
    has_collapsed = (before > 2 * after).all(0) | (before[0].max() > 2 * after[0].max())
    # An algebraic equation has only its Jacobian to damp it.
    ratio = jnp.where(before[0] > 2 * after[0], before[0] / after[0], 0)
    undamped = jnp.where(
        rows > 0, before[0] / (4 * rows), ratio * abs(vectors[0]).max()
    )
    return jnp.where(has_collapsed, jnp.maximum(abs(error), undamped), error)


def _stage_matrix(field: Linear, times_mass: Linear, like: jax.Array) -> _Field:
    """`(y, k) -> (4 M - J) k`, with the Jacobian J at y."""
    push = pushforward(field, like)
    return lambda y, k: 4 * times_mass(k) - push(y, k)


def _packed(state: PyTree) -> tuple[jax.Array, _Unpack]:
    """A state as one real vector, so that a complex field need not be holomorphic."""
    leaves, tree = jax.tree.flatten(state)
    split = lambda x: [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    groups = [split(jnp.asarray(x)) for x in leaves]
    parts = [part for group in groups for part in group]

    def unpack(vector: jax.Array) -> PyTree:
        pieces = iter(in_pieces(vector, parts))
        join = lambda group: (
            lax.complex(next(pieces), next(pieces)) if len(group) == 2 else next(pieces)
        )
        return tree.unflatten(map(join, groups))

    return end_to_end(parts), unpack


def _check_terms(term: Any) -> None:
    if isinstance(term, diffrax.MultiTerm):
        for part in term.terms:
            _check_terms(part)
    elif hasattr(term, "term"):  # diffrax wraps terms, as to reverse time.
        _check_terms(term.term)
    elif not isinstance(term, diffrax.ODETerm):
        raise ValueError(
            f"`Rodas4` solves ODEs, but was given a {type(term).__name__}. Use an "
            "`ODETerm`, as from `ControlTerm.to_ode()`, or another solver for an SDE."
        )
