"""Side-by-side timing and reporting for the benchmarks."""

import time

import jax


def race(contenders, *, rounds=15, seconds=0.02):
    """Return each contender's best time per call, in seconds.

    The contenders take turns, so that a slow spell on the machine falls on all
    alike. Each is called once first to warm its caches, and a turn repeats the
    call for about `seconds`.
    """
    repeats = {}
    for name, fn in contenders.items():
        jax.block_until_ready(fn())
        repeats[name] = max(1, int(seconds / _time(fn, 1)))
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, fn in contenders.items():
            best[name] = min(best[name], _time(fn, repeats[name]))
    return best


def _time(fn, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(fn())
    return (time.perf_counter() - start) / repeats


def report(label, ratio, target=None, note=""):
    """Print one measured ratio, and whether it is within its target."""
    verdict = ""
    if target is not None:
        verdict = f"target {target:g}x: {'met' if ratio <= target else 'MISSED'}"
    print(f"  {label:<58}{ratio:8.3f}x  {verdict:<22}{note}".rstrip(), flush=True)
