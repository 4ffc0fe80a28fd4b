"""What a `jit` asks for, and which function a jaxpr of one came from."""

# pyright: reportPrivateImportUsage=false

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

from . import _compat
from ._compat import (
    UNSPECIFIED,
    DebugInfo,
    Jaxpr,
    Params,
    PyTree,
    function_source,
    pe,
)
from .context import is_user_file

Jitted = Callable[..., PyTree]
"""A `jax.jit` object, or a private function of JAX's that its public one jits."""


def is_inlined(params: Params) -> bool:
    """Whether JAX would splice this `jit` into its caller."""
    return params["inline"] is _compat.EARLY_INLINE and leaves_placement_alone(params)


def leaves_placement_alone(params: Params) -> bool:
    """Whether a `jit` asks for no sharding and no layout."""
    shardings = params["in_shardings"] + params["out_shardings"]
    if shardings.count(UNSPECIFIED) != len(shardings):
        return False
    return not any(params["in_layouts"] + params["out_layouts"])


def is_from_jax(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr is that of one of JAX's own functions."""
    return not is_user_file(jaxpr.jaxpr.debug_info.func_filename or "")


def jitted_part(function: Jitted) -> Jitted | None:
    """A jitted function itself, or the private one that a JAX function wraps."""
    function = getattr(function, "_func", function)  # What a `jnp.ufunc` calls.
    if hasattr(function, "lower"):
        return function
    function = inspect.unwrap(function)
    names = getattr(function, "__globals__", {})
    if not names.get("__name__", "").startswith("jax._src."):
        return None
    return names.get(f"_{function.__name__}")


def python_function(jitted: Jitted) -> Callable[..., PyTree]:
    """The Python function under a result of `jitted_part`."""
    return getattr(jitted, "_fun", jitted)


def static_parameters(jitted: Jitted) -> Sequence[str]:
    """The names of a jitted function's static parameters."""
    info = getattr(jitted, "_jit_info", None)
    return () if info is None else info.static_argnames


def comes_from(info: DebugInfo, jitted: Jitted) -> bool:
    """Whether a jaxpr's debug information was made by this very `jax.jit` object.

    Each such object formats its function's source line once, and every jaxpr that
    comes from it holds that one string. A wrapper or a closure with the same line
    has an equal string, but not the same one.
    """
    if (own := getattr(jitted, "_jit_info", None)) is not None:
        return info.func_src_info is own.fun_sourceinfo
    # One of JAX's private functions, which only its public function ever jits.
    is_private = not hasattr(jitted, "lower")
    return is_private and info.func_src_info == function_source(jitted)


def original_traces(
    info: DebugInfo,
) -> Iterator[tuple[tuple[str, ...] | None, Callable[[], Jaxpr]]]:
    """Each call that JAX has traced of the `jax.jit` object behind a jaxpr.

    A jaxpr does not record its static arguments, but the keys of JAX's cache of
    traces do. Gives the names of a call's operands, and a function that traces it.
    """
    for reference, _, args, kwargs in pe.trace_to_jaxpr.cache_keys():  # pyright: ignore
        other = args[1] if len(args) > 1 else None
        if getattr(other, "func_src_info", None) is not info.func_src_info:
            continue
        if (function := reference()) is not None:
            trace = functools.partial(pe.trace_to_jaxpr, function, *args, **kwargs)
            yield other.arg_names, lambda trace=trace: trace()[0]  # pyright: ignore
