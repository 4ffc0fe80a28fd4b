"""The sweep of `jax.numpy`: its cases, operands and oracles, and the table in the docs.

Run this file to rewrite `docs/units/functions.md`.
"""

import dataclasses
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pint

import quax
from quax_units import Quantity

HERE = Path(__file__).parent
PAGE = HERE.parents[2] / "docs" / "units" / "functions.md"
MODES = ("top", "jit", "scan", "vmap", "grad")
REFUSALS = (pint.DimensionalityError, TypeError)

_A = np.array(
    [[4, 1, 0.5, 0.2], [1, 3, 0.3, 0.1], [0.5, 0.3, 2, 0.4], [0.2, 0.1, 0.4, 1]]
)
# Each operand's numbers, the unit that they are typed in, and the coherent SI unit.
OPERANDS = {
    "a": ([1.5, -0.25, 0.75, 2.125], "km", "m"),
    "b": ([410.3, 1900.7, 130.2, 2300.9], "m", "m"),
    "t": ([0.5, 1.25, 2.0, 3.5], "min", "s"),
    "A": (_A, "km", "m"),
    "B": (300 * _A[::-1] + 7, "m", "m"),
    "z": ([1 + 2j, -0.5j, 0.25, 3 - 1j], "km", "m"),
    "r": ([2e-4, 5e-4, 7e-4, 9e-4], "km/m", ""),
    "theta": ([10.0, 35.0, 80.0, 130.0], "deg", "rad"),
}
CONSTANTS = {"i": np.array([2, 0, 3, 1]), "c": np.array([True, False, True, False])}

# Functions with no operand that could carry a unit.
UNITLESS = [
    "array_repr", "array_str", "bartlett", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "blackman", "broadcast_shapes", "can_cast",
    "diag_indices", "einsum_path", "empty", "eye", "from_dlpack", "frombuffer",
    "fromfile", "fromiter", "fromstring", "gcd", "get_printoptions", "hamming",
    "hanning", "identity", "indices", "invert", "isdtype", "issubdtype", "iterable",
    "ix_", "kaiser", "lcm", "left_shift", "load", "mask_indices", "ones", "packbits",
    "printoptions", "promote_types", "ravel_multi_index", "result_type", "right_shift",
    "save", "savez", "set_printoptions", "tri", "tril_indices", "triu_indices",
    "unpackbits", "unravel_index", "zeros",
]  # fmt: skip

# Where a function refuses, and what to do about it. The sweep checks that it does.
_INLINED = {"jit", "scan", "grad"}
_BARE_CONSTANT_IN_DERIVATIVE = [
    "heaviside", "interp", "ldexp", "linalg.det", "linalg.eigh", "linalg.lstsq",
    "linalg.svd", "nan_to_num", "unwrap",
]  # fmt: skip
REFUSES = {
    **dict.fromkeys(_BARE_CONSTANT_IN_DERIVATIVE, ({"grad"}, "Use `quax_units.grad`.")),
    **dict.fromkeys(
        ["deg2rad", "degrees", "rad2deg", "radians"], (_INLINED, "Use `convert`.")
    ),
    "arange": (MODES, "The length would depend on the values: use `linspace`."),
    "histogram_bin_edges": (MODES, "Make the edges with `linspace`."),
    "nanprod": (MODES, "The unit would depend on the values."),
    "sinc": ({"grad"}, "Only on newer versions of JAX. Use `quax_units.grad`."),
}
DEPENDS_ON_JAX = {"sinc"}

# Where pint's NumPy support drops a unit, rounds in km/m or, before 0.26, skips a
# conversion.
PINT_IS_WRONG = {
    "around", "ceil", "floor", "floor_divide", "fmod", "frexp", "full", "mod", "modf",
    "remainder", "rint", "round", "trunc",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Case:
    section: str
    name: str
    call: str
    units: tuple[str, ...]

    @property
    def variables(self):
        used = re.findall(r"(?<![\w.\"])\w+", self.call)
        return list(dict.fromkeys(word for word in used if word in OPERANDS))

    def function(self, module):
        return functools.reduce(
            lambda m, n: getattr(m, n, None), self.name.split("."), module
        )

    def evaluate(self, module, *operands):
        names = {"np": module, "f": self.function(module), **CONSTANTS}
        return eval(self.call, names | dict(zip(self.variables, operands)))

    def transformed(self, mode):
        """The call under a transformation, as a function of the operands."""
        fn = functools.partial(self.evaluate, jnp)

        def total(*xs):
            floats = [
                x for x in leaves(fn(*xs)) if jnp.issubdtype(x.dtype, jnp.inexact)
            ]
            return jnp.sum(jnp.real(floats[0]) * _weights(floats[0].shape))

        twice = lambda xs: [jnp.stack([x, x]) for x in xs]
        return {
            "top": fn,
            "jit": jax.jit(fn),
            "scan": lambda *xs: jax.lax.scan(lambda _, x: (_, fn(*x)), (), twice(xs))[
                1
            ],
            "vmap": lambda *xs: jax.vmap(fn)(*twice(xs)),
            "grad": jax.grad(total),
        }[mode]

    def run(self, mode):
        """The results under `quaxify`, on operands in mixed units."""
        operands = [Quantity(*OPERANDS[name][:2]) for name in self.variables]
        return leaves(quax.quaxify(self.transformed(mode))(*operands))

    def in_si(self, mode):
        """Plain JAX's results on SI magnitudes, and the units that they must have."""
        operands = [_pint(name).m_as(OPERANDS[name][2]) for name in self.variables]
        operands = list(map(jnp.asarray, operands))
        results, units = leaves(self.transformed(mode)(*operands)), self.units
        if mode == "grad":
            outs = zip(leaves(self.evaluate(jnp, *operands)), units)
            above = next(u for x, u in outs if jnp.issubdtype(x.dtype, jnp.inexact))
            below = OPERANDS[self.variables[0]][2]
            units = [f"({above.replace('-', '1')}) / ({below or 1})"]
        if self.name in ("deg2rad", "radians"):
            results = [x * (180 / np.pi) for x in results]
        if self.name in ("rad2deg", "degrees"):
            results = [x * (np.pi / 180) for x in results]
        return list(zip(results, units, strict=True))

    def in_pint(self):
        """pint's results on NumPy, or None if it has none."""
        try:
            return leaves(self.evaluate(np, *map(_pint, self.variables)))
        except Exception:
            return None


def leaves(tree):
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Quantity))


def _weights(shape):
    return np.linspace(1, 2, int(np.prod(shape)), dtype="float32").reshape(shape)


def _pint(name):
    numbers, unit, _ = OPERANDS[name]
    return pint.Quantity(np.array(numbers), unit)


def _read_cases():
    section = ""
    for line in (HERE / "sweep_cases.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            section = line[3:]
        elif line and not line.startswith("#"):
            names, call, units = line.split(" | ")
            for name in names.split():
                yield Case(section, name, call, tuple(units.split(", ")))


CASES = list(_read_cases())


def page():
    """The text of the table in the docs."""
    refused = sum("top" in modes for modes, _ in REFUSES.values())
    lines = [
        "# Functions with units",
        "",
        "<!-- Generated by packages/quax-units/tests/sweep.py. -->",
        "",
        "Look up a function here to see the unit of its result, and whether it raises "
        "an error (*refuses*) anywhere. Call it from `quax.numpy`, or from `jax.numpy` "
        "inside `quaxify`; the [guide](guide.md) shows how.",
        "",
        f"Of the {len(CASES)} functions in `jax.numpy`, `linalg` and `fft` that take "
        f"an array, {len(CASES) - refused} give the right answer for the call shown, "
        f"and {refused} refuse. Each call is compared with plain JAX on SI magnitudes, "
        "and with pint where pint has the function. It runs at the top level of "
        "`quaxify` and under an inner `jit`, `scan`, `vmap` and `grad`. A refusal is "
        "an error when tracing; no call gives a wrong answer.",
        "",
        "`a`, `A` and complex `z` are in km, `b` and `B` in m, `t` in minutes, `theta` "
        "in degrees and `r` in km/m. `i` and `c` are plain indices and a mask. Results "
        "are shown in SI units, with – for a plain array.",
        "",
        "Two kinds of call differ from the ones shown, and refuse. The histograms need "
        "an array of edges, since with a number of `bins` JAX widens the range by a "
        "bare 0.5. `unique` and the set functions need `size`, as they do under `jit`.",
        "",
        "Rounding takes a pure number, or an angle in radians. `frexp` counts in SI. "
        "The default `atol` of `isclose` is zero for a value with a dimension. "
        "`nan_to_num` raises when it runs if it meets an infinity and has no Quantity "
        "for `posinf` or `neginf`. "
        "`percentile` takes a bare `q`, and `quantile` also one in percent. Of a value "
        "with a dimension, `log` and `slogdet` give a [logarithm](probability.md).",
        "",
        "Within an inner `jit`, a loop or `grad`, Quax sees only the arithmetic of "
        "`mean`, `std`, `var` and `linspace`. So there they refuse °C: convert it to "
        "K. With 180 or 360 angles, `linspace` and some derivatives of the others look "
        "like [a conversion](guide.md#angles), and refuse too. Write out the sum and "
        'divide it by `Quantity(180, "")`, or use `quax_units.grad`.',
        "",
        "Libraries guard a division with `where(d == 0, 1, d)`. There the literal is 1 "
        "in SI units, whatever the unit of `d`, and ±`finfo.tiny` fits any unit. The "
        "test must be for equality, on a value of the same dimension. A sum, product, "
        "minimum or maximum over the result's entries raises, as does a power in whose "
        "unit the dtype cannot hold that 1. Then write `Quantity(1, unit)`.",
    ]
    for section in dict.fromkeys(case.section for case in CASES):
        lines += ["", f"## {section}", "", "| function | call | result | refuses |"]
        lines.append("|---|---|---|---|")
        rows = {}
        for case in CASES:
            if case.section == section:
                modes, advice = REFUSES.get(case.name, ((), ""))
                where = ", ".join(f"`{mode}`" for mode in MODES if mode in modes)
                where = "Always" if "top" in modes else where and f"Under {where}"
                units = ", ".join(case.units).replace("-", "–")
                row = f"`{case.call}` | {units} | {where and f'{where}. {advice}'}"
                rows.setdefault(row, []).append(f"`{case.name}`")
        lines += [f"| {', '.join(names)} | {row} |" for row, names in rows.items()]
    lines += [
        "",
        "## Mixed arrays",
        "",
        "On [an array with several units](mixed.md), `solve` pivots as it would in SI, "
        "`expm` balances its matrix, and `lstsq` scales its columns to one size. That "
        "keeps rounding errors independent of your units, and means that `rcond` "
        "applies to the scaled matrix.",
        "",
        "These refuse: any use of the singular values from `lstsq`, or of the factors "
        "from `lu_factor` but a solve; the `mean` of 180 or 360 angles; "
        "`vmap` of `det`, `expm` or `lstsq` over any axis but the first; and, "
        "inside `quaxify`, `jax.grad` of `expm`, `det`, `slogdet` and `eigvals`.",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
