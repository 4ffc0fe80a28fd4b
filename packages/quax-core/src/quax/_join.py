"""Giving one structure to values that meet at a branch or a loop's carry."""

from collections.abc import Sequence
from typing import Any

from . import _compat
from ._facts import UNDEFINED, either, known, remember
from ._forms import Form, leaves_of
from ._lazy import force, is_custom, is_custom_form
from ._operation import dense
from ._retrace import Program, Recent, ask_of, trace
from ._trace import with_fills
from ._value import materialise

_joined = Recent(256)


def _ask_hooks(a: Any, b: Any) -> Any:
    """Both values converted by the first `join` hook to answer, or NotImplemented."""
    for first, second, order in ((a, b, 1), (b, a, -1)):
        if not is_custom(first):
            continue
        pair = with_fills(type(first).join, (first, second))
        if pair is NotImplemented:
            continue
        name = f"{type(first).__name__}.join"
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"{name} must return two values, or NotImplemented.")
        pair = [force(x) for x in pair]
        left, right = map(Form.of, pair)
        if not left.matches(right):
            raise TypeError(
                f"{name} must give its two results one structure, but returned "
                f"{left} and {right}."
            )
        return pair[::order]
    return NotImplemented


def join(a: Any, b: Any) -> tuple[Any, Any]:
    """Convert two arrays or Values to one structure, as a branch would.

    For the `join` hook of a type whose leaves may themselves be Values. Two that
    neither share a structure nor have a hook that finds one are materialised.
    """
    if Form.of(a).matches(Form.of(b)):
        return a, b
    if (pair := _ask_hooks(a, b)) is not NotImplemented:
        return pair[0], pair[1]
    return materialise(a), materialise(b)


def common_form(a: Form, b: Form, aval: Any) -> Form | None:
    """The form that two have in common; `None` if only materialising gives one."""
    fact = either(a.fact, b.fact)
    if a.matches(b):
        return a.knowing(fact)
    if not (is_custom_form(a) or is_custom_form(b)):
        return Form.plain(aval, fact)

    def ask(x: Any, y: Any) -> list[Any]:
        pair = _ask_hooks(x, y)
        return [] if pair is NotImplemented else pair[:1]

    outputs = _joined.get((a, b), lambda: trace(ask, (a, b)).outputs)
    return outputs[0].knowing(fact) if outputs else None


def convert(x: Any, form: Form) -> Any:
    """Bring `x` to a form that `common_form` found for it, or to a plain array."""
    if (converted := try_convert(x, form)) is NotImplemented:
        raise TypeError(
            f"Could not convert {Form.of(x)} to {form}. Joining a value with the "
            "result of an earlier `join` must give that result's structure again."
        )
    return converted


def try_convert(x: Any, form: Form) -> Any:
    """As `convert`, but NotImplemented where no hook leads to that form."""
    if Form.of(x).matches(form):
        return x
    if form.tree is None:
        return dense(x, form.avals[0])
    if known(x) == UNDEFINED:
        return form.stand_in()
    pair = _ask_hooks(x, form.stand_in())
    if pair is NotImplemented or not Form.of(pair[0]).matches(form):
        return NotImplemented
    return remember(_vary_like(pair[0], form), known(x))


def _vary_like(x: Any, form: Form) -> Any:
    """Inside `shard_map`, leaves that meet must vary over the same mesh axes."""
    if not any(map(_compat.varying_axes, form.avals)):
        return x
    axes = map(_compat.varying_axes, form.avals)
    return form.build(list(map(_compat.vary, leaves_of([x]), axes)))


def conform(program: Program, outputs: Sequence[Form]) -> Program:
    """A program with its results converted to these forms."""
    if all(map(Form.matches, program.outputs, outputs)):
        return program
    outputs = tuple(outputs)
    return program.then(outputs, lambda outs: list(map(convert, outs, outputs)))


def can_fit(form: Form, room: Form) -> bool:
    """Whether `fit_into` takes a value of the one form to the other."""
    if form.kind is not room.kind or form.matches(room):
        return False
    return ask_of(form, lambda x: _fit(x, room) is not NotImplemented)


def _fit(x: Any, room: Form) -> Any:
    out = type(x).fit_into(x, room.stand_in())
    if out is not NotImplemented and not Form.of(out).matches(room):
        raise TypeError(
            f"{type(x).__name__}.fit_into must return the structure that it is given, "
            f"{room}, but returned {Form.of(out)}."
        )
    return out if out is NotImplemented else _vary_like(out, room)


def fitted(program: Program, rooms: Sequence[Form | None]) -> Program:
    """A program with its first results fitted into these forms, where they can be."""
    chosen = {
        i: room
        for i, (form, room) in enumerate(zip(program.outputs, rooms))
        if room is not None and can_fit(form, room)
    }
    if not chosen:
        return program
    return program.then(
        ("fitted", *chosen.items()),
        lambda outs: [
            _fit(x, chosen[i]) if i in chosen else x for i, x in enumerate(outs)
        ],
    )
