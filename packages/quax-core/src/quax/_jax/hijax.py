"""What we assume of hijax, which is imported only when a program uses it."""

import importlib
import sys
from typing import Any


def hijax_module() -> Any:
    """JAX's hijax module, imported on first use."""
    return importlib.import_module("jax._src.hijax")


def hijax_primitive_class() -> Any:
    """The base class of hijax primitives."""
    return getattr(hijax_module(), "HiPrim", None) or hijax_module().VJPHiPrimitive


def is_ldexp(prim: object) -> bool:
    """Whether a hijax primitive is that of `jax.numpy.ldexp`."""
    return type(prim) is getattr(sys.modules["jax._src.numpy.ufuncs"], "Ldexp", None)


def is_library_hijax(prim: object) -> bool:
    """Whether a hijax primitive is that of a `jax.numpy` function, like `einsum`."""
    return type(prim).__module__.startswith("jax._src.numpy.")


def hijax_derivatives(prim: Any) -> tuple[bool, bool]:
    """Whether a hijax primitive has a JVP, and a VJP that is not derived from it."""
    kind, base = type(prim), hijax_primitive_class()
    has_jvp = kind.jvp is not base.jvp
    derived = any(
        kind.vjp_fwd is getattr(hijax_module(), name, None)
        for name in ("_vjp_fwd_from_jvp", "_vjp_fwd_from_lin")
    )
    return has_jvp, kind.vjp_fwd is not base.vjp_fwd and not (has_jvp and derived)
