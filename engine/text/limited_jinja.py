"""Compiles Jinja templates that raise OverLimitError before they take too much time or memory.

Jinja's sandbox keeps a template away from Python's objects, but lets it loop and allocate without end. Here every loop,
operator, filter and call checks the thread's `TimeLimit`, and the size of what it makes.
"""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context, markup_join, str_join
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import generate_lorem_ipsum
from jinja2.visitor import NodeTransformer

from engine.limits import OverLimitError, check_time, checking_at_each_call
from engine.text import template_sizes
from engine.text.template_sizes import MAX_CHARACTERS, Estimate, check_bits, check_size, own_size, printed_size

_MAX_BYTES_IN_ALL = 200_000_000
_LONG_TEXT = 1_000_000
_MANY_CHARACTERS = 2000  # Some filters take a time that grows with the square of a text's length.
_MANY_ITEMS = 100_000
_OPERATORS = {"+": operator.add, "*": operator.mul, "**": operator.pow, "%": operator.mod}
_FILTERS_THAT_PRINT_NOTHING = frozenset(
    {"attr", "batch", "count", "d", "default", "dictsort", "first", "items", "last", "length", "list", "map", "max"}
    | {"min", "random", "reject", "rejectattr", "reverse", "select", "selectattr", "slice", "sort", "sum", "unique"}
)
# These take one quick step even with a long text. Checking at each call would slow all threads for nothing.
_QUICK_FILTERS = frozenset(
    {"capitalize", "count", "d", "default", "e", "escape", "first", "fromjson", "last", "length", "lower"}
    | {"replace", "safe", "string", "tojson", "trim", "truncate", "truncate_tokens", "upper"}
)


class _Totals(threading.local):
    """What this thread's template has made so far."""

    written_characters = 0
    made_bytes = 0


_totals = _Totals()


class LimitedJinja:
    """Compiles templates as an environment would, but with the limits. The environment itself is not changed."""

    def __init__(self, original: SandboxedEnvironment) -> None:
        limited: Any = original.overlay()
        limited.filters = {name: _limited_filter(original, name) for name in original.filters}
        limited.filters |= {check.__name__: check for check in (_begin, _tick, _write, _hold, _concatenate)}
        limited.tests = {name: _limited_test(test) for name, test in original.tests.items()}
        limited.intercepted_binops = frozenset(_OPERATORS)
        limited.call_binop = _call_operator
        limited.call = partial(_call, original)
        self._environment: SandboxedEnvironment = limited

    def parse(self, source: str) -> nodes.Template:
        """The syntax tree, without the checks. Jinja can analyse it without computing constants such as `10**99`."""
        return self._environment.parse(source)

    def compile(self, source: str) -> Template:
        tree = _CheckInserter().visit(self.parse(source))
        tree.body.insert(0, _statement(_begin))
        tree.set_lineno(1)
        tree.set_environment(self._environment)
        return self._environment.from_string(tree)


class _CheckInserter(NodeTransformer):
    """Adds checks where the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For():
                if not _begins_with_tick(node.body):
                    node.body.insert(0, _statement(_tick))
                if isinstance(node.test, nodes.Expr):
                    node.test = _through(_tick, node.test)
            case nodes.Output():
                node.nodes = [_through(_write, child) if _is_computed(child) else child for child in node.nodes]
                own_text = sum(len(child.data) for child in node.nodes if isinstance(child, nodes.TemplateData))
                if own_text:
                    return [_statement(_tick, own_text), node]  # type: ignore[return-value]
            case nodes.Concat():
                return _through(_concatenate, nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") if not _has_slice(node):
                return _through(_hold, node)
        return node


def _begins_with_tick(body: list[nodes.Node]) -> bool:
    match body:
        case [nodes.ExprStmt(node=nodes.Filter(name=name)), *_]:
            return name == _tick.__name__
    return False


def _is_computed(node: nodes.Node) -> bool:
    return not isinstance(node, nodes.TemplateData)


def _has_slice(node: nodes.Node) -> bool:
    return any(isinstance(child, nodes.Slice) for child in node.iter_child_nodes())


def _through(check: Callable[..., object], node: nodes.Expr, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, check.__name__, list(arguments), [], None, None, lineno=node.lineno)


def _statement(check: Callable[..., object], *arguments: int) -> nodes.ExprStmt:
    return nodes.ExprStmt(_through(check, nodes.Const(None), *map(nodes.Const, arguments)))


# Jinja runs a filter while it compiles, if the arguments are constant, unless the filter takes the context.


@pass_context
def _begin(_context: Context, _value: None) -> None:
    _totals.written_characters = 0
    _totals.made_bytes = 0


# The next two run for every part of every template, so they make as few calls as they can.


@pass_context
def _tick(_context: Context, value: object, written_characters: int = 0) -> object:
    check_time()
    total = _totals.written_characters = _totals.written_characters + written_characters
    if total > MAX_CHARACTERS:
        check_size(total)
    return value


@pass_context
def _write(_context: Context, value: object) -> object:
    characters = len(value) if type(value) is str else printed_size(value)
    total = _totals.written_characters = _totals.written_characters + characters
    if total > MAX_CHARACTERS:
        check_size(total)
    return value


@pass_context
def _hold(_context: Context, container: Any) -> object:
    """A list or an object that the template writes out keeps its items in memory."""
    items = container.values() if isinstance(container, dict) else container
    _count_made(sum(map(sys.getsizeof, items)))
    return container


@pass_context
def _concatenate(context: Context, parts: list[object]) -> object:
    check_size(sum(map(printed_size, parts)))
    join = markup_join if context.eval_ctx.autoescape else str_join
    return _check_result(join(parts))


def _count_made(size: int) -> None:
    _totals.made_bytes += size
    if _totals.made_bytes > _MAX_BYTES_IN_ALL:
        raise OverLimitError(f"the values that it computes take more than the limit of {_MAX_BYTES_IN_ALL:,} bytes")


def _count_kept(item: object) -> object:
    _count_made(sys.getsizeof(item))
    return item


def _check_result(result: object) -> object:
    """Most results are soon dropped, so only the long ones count towards the total."""
    if type(result) is str and len(result) <= _MANY_CHARACTERS:
        return result
    check_time()
    if type(result) is int:
        check_bits(result.bit_length())
    elif (size := own_size(result)) > _LONG_TEXT:
        check_size(size)
        _count_kept(result)
    return result


def _check_estimate(estimate: Estimate, /, *arguments: object, **keywords: object) -> None:
    try:
        size = int(estimate(*arguments, **keywords))
    except (TypeError, ValueError, AttributeError, OverflowError):
        return  # The arguments are wrong, and the operation itself says best how.
    check_size(size)


def _call_operator(_context: Context, symbol: str, left: Any, right: Any) -> object:
    if symbol == "+":
        return _check_result(left + right)
    _check_estimate(template_sizes.OF_OPERATORS[symbol], left, right)
    return _check_result(_OPERATORS[symbol](left, right))


def _call(original: SandboxedEnvironment, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    method = getattr(function, "__wrapped__", function) if callable(function) else None  # The sandbox wraps `format`.
    owner = getattr(method, "__self__", None)
    own_keywords = {name: value for name, value in keywords.items() if name not in ("_loop_vars", "_block_vars")}
    if isinstance(owner, str | bytes | int) and (estimate := template_sizes.OF_METHODS.get(method.__name__)):  # type: ignore[union-attr]
        arguments = tuple(map(_without_laziness, arguments))
        _check_estimate(estimate, owner, *arguments, **own_keywords)
    elif function is generate_lorem_ipsum:
        _check_estimate(template_sizes.lorem_ipsum, *arguments, **own_keywords)
        with checking_at_each_call():
            return _check_result(original.call(context, function, *arguments, **keywords))
    check_time()
    result = original.call(context, function, *arguments, **keywords)
    is_existing_value = result is owner or isinstance(owner, dict)
    return result if is_existing_value else _check_result(result)


def _limited_filter(original: SandboxedEnvironment, name: str) -> Callable[..., object]:
    estimate = template_sizes.OF_FILTERS.get(name)
    may_print = name not in _FILTERS_THAT_PRINT_NOTHING
    function: Any = original.filters[name]
    is_plain = not hasattr(function, "jinja_pass_arg")  # It takes neither the context nor the environment.

    @pass_context
    def limited(context: Context, value: Any, /, *arguments: Any, **keywords: Any) -> object:
        check_time()
        if estimate:
            value = _without_laziness(value)
        if may_print and type(value) is not str:
            check_size(printed_size(value))
        if estimate:
            _check_estimate(estimate, value, *arguments, **keywords)
        if _may_be_slow(name, value):
            with checking_at_each_call():
                result = original.call_filter(name, value, arguments, keywords, context, context.eval_ctx)
        elif is_plain:
            result = function(value, *arguments, **keywords)  # `call_filter` takes several times as long.
        else:
            result = original.call_filter(name, value, arguments, keywords, context, context.eval_ctx)
        if name == "map":
            return (_count_kept(item) for item in result)
        return result if result is value else _check_result(result)

    return limited


def _limited_test(test: Any) -> Callable[..., object]:
    """Filters such as `select` call a test for each item."""

    @wraps(test)
    def limited(*arguments: object, **keywords: object) -> object:
        check_time()
        return test(*arguments, **keywords)

    return limited


def _may_be_slow(filter_name: str, value: object) -> bool:
    if filter_name == "pprint":
        return True
    if isinstance(value, str):
        return len(value) > _MANY_CHARACTERS and filter_name not in _QUICK_FILTERS
    return isinstance(value, (list, tuple, dict)) and len(value) > _MANY_ITEMS


def _without_laziness(value: Any) -> Any:
    """Filters such as `map` give their items one by one, but an estimate needs them all."""
    return list(value) if isinstance(value, Iterator) else value
