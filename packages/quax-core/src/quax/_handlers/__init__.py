"""Core's own treatment of primitives that hold sub-programs or change no value.

A rule serves one type, and a handler serves them all. To add one:

1. Put it in its family's file, under `@handles(primitive)`. Import a new file here.
2. It gets an `Operation`, and returns a list of results, or `NotImplemented` to go on
   to the next step of dispatch.
3. If the primitive holds a jaxpr, `retrace` it, as `checkpoint` does in `calls.py`.
   Pass `always=True`, since the body may lift a Value even if every operand is plain.
4. Test it against dense JAX, with the types in `tests/sample_types.py`. `Sealed`
   refuses to materialise, so it passes only if the type was kept.
"""

from . import (  # noqa: F401
    branches,
    calls,
    custom_vmap,
    debug,
    derivatives,
    expand,
    identity,
    linear,
    loops,
    shard_map,
    warm,
)
