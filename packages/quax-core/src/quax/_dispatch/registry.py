"""The rules that users register, and the choice among them."""

import abc
import contextlib
import functools
import inspect
import threading
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import plum

from .._jax import _compat
from .._jax._compat import Primitive
from .._jax.jits import Jitted, jitted_part, python_function
from .._values.value import Item, Value

AnyRule = Callable[..., Any]
Rule = TypeVar("Rule", bound=AnyRule)

_lock = threading.RLock()


class Rules:
    """The rules for one primitive or one library function."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._added: list[tuple[AnyRule, int]] = []
        self._tables: dict[bool, tuple[plum.Function | None, bool]] = {}
        self._chosen: dict[tuple[type, ...], AnyRule | None] = {}

    def add(self, rule: AnyRule, precedence: int) -> None:
        """Add a rule. Its annotations are read at first use, so may be forward ones."""
        global _generation
        with _lock:
            self._added.append((rule, precedence))
            self._tables, self._chosen = {}, {}
            _generation += 1
        if _may_change_a_trace(rule):
            jax.clear_caches()  # Or an outer `jit` would go on running the old rule.

    def mentions(self, kind: type) -> bool:
        """Whether some rule names this Value type, or a concrete base of it."""
        named = (x for rule, _ in self._added for x in _value_types(rule))
        return any(issubclass(kind, x) and not inspect.isabstract(x) for x in named)

    def choose(self, operands: Sequence[object], plain: bool) -> AnyRule | None:
        """The most specific rule that matches; `plain` if no operand is a Value."""
        key = tuple(map(type, operands))
        chosen = self._chosen  # Another thread's `add` may replace it.
        if key in chosen:
            return chosen[key]
        with _lock:
            if plain not in self._tables:
                self._tables[plain] = self._table(plain)
            function, by_type = self._tables[plain]
            rule = None
            if function is not None:
                rule = self._resolve(function, tuple(operands))
            if by_type:
                self._chosen[key] = rule
            return rule

    def _resolve(
        self, function: plum.Function, operands: tuple[object, ...]
    ) -> AnyRule | None:
        try:
            return function.resolve_method(operands)[0]
        except plum.NotFoundLookupError:
            return None
        except plum.AmbiguousLookupError as error:
            error.add_note(
                f"Two rules for `{self._name}` are ambiguous: both match, and neither "
                "is more specific. Register a rule for exactly these types, or give "
                "one of them a higher `precedence`."
            )
            raise

    def _table(self, plain: bool) -> tuple[plum.Function | None, bool]:
        """A plum function of the rules, and whether types alone decide among them."""

        def rules() -> None: ...

        rules.__name__ = rules.__qualname__ = self._name
        function, annotations = None, []
        for rule, precedence in self._added:
            signature = _signature(rule, precedence)
            mentioned = _mentioned(signature)
            # `*xs: Mine | ArrayLike` must not capture every plain operation.
            if plain and any(map(_is_value_type, mentioned)):
                continue
            if function is None:
                function = plum.Function(rules)
            function.register(rule, signature, precedence=None)
            annotations += mentioned
        return function, all(map(_is_decided_by_type, annotations))


def _signature(rule: AnyRule, precedence: int) -> plum.Signature:
    """The types of a rule's positional arguments."""
    # Plum reports any annotation that cannot be resolved.
    with contextlib.suppress(AttributeError, NameError, TypeError):
        rule.__annotations__.update(typing.get_type_hints(rule, include_extras=True))
    given = plum.Signature.from_callable(rule)

    def respelled(annotation: object) -> object:
        # Beartype, under plum, caches `A | B` by its text, and so would mistake a
        # redefined class for the old one. It does not do that to a `Union`.
        return typing.Union[tuple(_alternatives(annotation))]  # noqa: UP007

    varargs = {"varargs": respelled(given.varargs)} if given.has_varargs else {}
    return plum.Signature(
        *map(respelled, given.types), **varargs, precedence=precedence
    )


def _mentioned(signature: plum.Signature) -> list[Any]:
    varargs = [signature.varargs] if signature.has_varargs else []
    return list(_alternatives(*signature.types, *varargs))


def _value_types(rule: AnyRule) -> list[type]:
    mentioned = filter(_is_value_type, _mentioned(_signature(rule, 0)))
    return [typing.get_origin(x) or x for x in mentioned]


def _may_change_a_trace(rule: AnyRule) -> bool:
    """Whether a new rule could apply to a program that has been traced already."""
    if not TRACED:
        return False
    try:
        typing.get_type_hints(rule)
    except (AttributeError, NameError, TypeError):
        return True  # It names a class that is not defined yet.
    named = tuple(_value_types(rule))
    return not named or any(issubclass(kind, named) for kind in list(TRACED))


def _alternatives(*annotations: Any) -> Iterator[Any]:
    """The annotations, with unions taken apart."""
    for annotation in annotations:
        if typing.get_origin(annotation) in (typing.Union, types.UnionType):
            yield from _alternatives(*typing.get_args(annotation))
        elif type(annotation).__name__ == "TypeAliasType":
            yield from _alternatives(annotation.__value__)
        else:
            yield annotation


def _is_value_type(annotation: object) -> bool:
    annotation = typing.get_origin(annotation) or annotation
    return isinstance(annotation, type) and Value in annotation.__mro__


def _is_decided_by_type(annotation: object) -> bool:
    if annotation is jax.Array or annotation is Any:
        return True
    check = type(annotation).__instancecheck__ if isinstance(annotation, type) else None
    ordinary = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)
    return check in ordinary or bool(plum.is_faithful(annotation))


PRIMITIVE_RULES: dict[Primitive, Rules] = {}
FUNCTION_RULES: dict[str, dict[Jitted, Rules]] = {}
"""By source line, which several functions may share, and then by jitted function."""
BATCHED_RULES: set[AnyRule] = set()
"""The function rules that take calls which `vmap` has batched."""
TRACED: set[type] = set()
"""Every Value type that has been on a trace."""
_generation = 0


def has_function_rules(kind: type) -> bool:
    """Whether any rule for a whole function names this Value type."""
    return _has_function_rules(kind, _generation)


@functools.lru_cache(64)
def _has_function_rules(kind: type, _: int) -> bool:
    tables = list(FUNCTION_RULES.values())
    return any(rules.mentions(kind) for table in tables for rules in table.values())


def generation() -> int:
    """A number that changes with every new rule, for the keys of caches."""
    return _generation


def register(
    *primitives: Primitive | Iterable[Primitive], precedence: int = 0
) -> Callable[[Rule], Rule]:
    """Add a rule for primitives, chosen by its positional arguments' annotations.

    The rule takes the operands, each a Value or a plain array, and the primitive's
    parameters as keywords. It returns what the primitive would, as Values or
    arrays, or `NotImplemented` to go on as if it had not matched. A rule that
    names a Value type applies only when some operand is a Value.

    Args:
        primitives: For example `jax.lax.add_p`, or a group from `quax.families`. A
            rule that has the keyword-only parameter `primitive` is told which it got.
        precedence: Among matching rules of which none is the most specific, the
            highest wins.
    """
    groups = [x if isinstance(x, Iterable) else [x] for x in primitives]
    chosen: list[Any] = [primitive for group in groups for primitive in group]
    if not primitives or not all(isinstance(x, Primitive) for x in chosen):
        raise TypeError(
            f"`register` takes a JAX primitive such as `jax.lax.add_p`, or several, "
            f"not {', '.join(map(repr, primitives))}. For a library function, use "
            "`register_function`."
        )

    def add(rule: Rule) -> Rule:
        for primitive in chosen:
            rules = PRIMITIVE_RULES.setdefault(primitive, Rules(primitive.name))
            rules.add(_told(rule, primitive), precedence)
        return rule

    return add


def _told(rule: AnyRule, primitive: Primitive) -> AnyRule:
    """A rule that is given its primitive, if it asks for that."""
    wanted = inspect.signature(rule).parameters.get("primitive")
    if wanted is None or wanted.kind is not wanted.KEYWORD_ONLY:
        return rule

    @functools.wraps(rule)
    def told(*operands: Item, **params: Any) -> object:
        return rule(*operands, primitive=primitive, **params)

    return told


def register_function(
    function: Callable[..., Any], *, precedence: int = 0, batched: bool = False
) -> Callable[[Rule], Rule]:
    """Add a rule for a whole jitted function, where its primitives would mislead.

    The rule is chosen as in `register`. It takes the function's array operands
    and the keyword `call`, a `quax.FunctionCall`, and returns a list of results or
    `NotImplemented`. It may convert the operands, run `call` and label what comes
    back. It must not call the function again, whose static arguments it cannot see.

    The rule applies only to the function's own program, with all its arguments and
    results. A derivative of it does not match, nor does a wrapper such as
    `functools.partial`, though the call inside the wrapper does. A function that JAX
    inlines cannot be seen inside a jit or a loop.

    Args:
        function: A function under `jax.jit`, such as `jax.numpy.hypot`, or one
            of JAX's that hands its work to one, such as `jax.numpy.interp`.
        precedence: As in `register`.
        batched: Whether the rule also takes a call that `vmap` has batched. Such a
            rule either works wherever the batch axes are, or reads
            `FunctionCall.batch_rank`.
    """
    if (jitted := jitted_part(function)) is None:
        raise TypeError(
            f"{function!r} is not a `jax.jit` function, so Quax never sees it called. "
            "Register rules for the jitted function or the primitives that it uses."
        )
    source = _compat.function_source(jitted)
    table, body = FUNCTION_RULES.setdefault(source, {}), python_function(jitted)
    # Two jits of one Python function share their rules.
    shared = (rules for f, rules in table.items() if python_function(f) is body)
    rules = next(shared, Rules(source.split()[0]))

    def add(rule: Rule) -> Rule:
        if batched:
            BATCHED_RULES.add(rule)
        table.setdefault(jitted, rules).add(rule, precedence)
        return rule

    return add
