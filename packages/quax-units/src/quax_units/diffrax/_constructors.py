"""Building those of diffrax's objects whose constructors refuse a Quantity."""

from typing import Any

import diffrax

import quax


def _build(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return quax.quaxify(lambda args, kwargs: cls(*args, **kwargs))(args, kwargs)


def SaveAt(**kwargs: Any) -> diffrax.SaveAt:
    """A `diffrax.SaveAt` whose `ts` may have units."""
    return _build(diffrax.SaveAt, (), kwargs)


def SubSaveAt(**kwargs: Any) -> diffrax.SubSaveAt:
    """A `diffrax.SubSaveAt` whose `ts` may have units."""
    return _build(diffrax.SubSaveAt, (), kwargs)


def StepTo(ts: Any) -> diffrax.StepTo:
    """A `diffrax.StepTo` whose `ts` may have units."""
    return _build(diffrax.StepTo, (ts,), {})


def PIDController(*args: Any, **kwargs: Any) -> Any:
    """A `diffrax.PIDController` whose `step_ts` and `jump_ts` may have units.

    diffrax's own class is enough for an `atol`, `dtmin` and `dtmax` with units.
    """
    return _build(diffrax.PIDController, args, kwargs)


def ClipStepSizeController(*args: Any, **kwargs: Any) -> diffrax.ClipStepSizeController:
    """A `diffrax.ClipStepSizeController` whose times may have units."""
    return _build(diffrax.ClipStepSizeController, args, kwargs)
