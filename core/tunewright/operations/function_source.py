"""A function from a notebook or a script as the text of a module, so that a run can store it unpickled."""

import __future__

import ast
import dis
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any


class Unstorable(Exception):
    """Its message completes "The reward cannot be stored, as ..."."""


def module_source(function: Callable[..., Any], name: str) -> str:
    """Source that defines `name` as the function, with the imports, constants and helpers that it uses."""
    writer = _Writer(getattr(function, "__module__", None))
    writer.define(name, function)
    # Annotations may name what the function itself never uses.
    return "\n\n".join(["from __future__ import annotations", *writer.statements]) + "\n"


class _Writer:
    def __init__(self, home: str | None) -> None:
        self.home = home  # what comes from other modules is imported
        self.statements: list[str] = []
        self.defined: dict[str, Any] = {}

    def define(self, name: str, value: Any) -> None:
        if name in self.defined:
            if self.defined[name] is not value:
                raise Unstorable(f"it uses two things called '{name}'")
            return
        self.defined[name] = value
        origin, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        imported = origin not in (self.home, "__main__") and getattr(
            sys.modules.get(origin or ""), own_name, None
        )
        if isinstance(value, ModuleType):
            self.statements.append(f"import {own_name} as {name}")
        elif imported is value:
            self.statements.append(f"from {origin} import {own_name} as {name}")
        elif callable(value) and isinstance(plain := inspect.unwrap(value), FunctionType):
            self._function(name, plain, decorated=plain is not value)
        elif isinstance(value, re.Pattern):
            self.statements.append(f"import re\n{name} = re.compile({value.pattern!r}, {value.flags})")
        else:
            self.statements.append(f"{name} = {_literal(name, value)}")

    def _function(self, name: str, function: FunctionType, decorated: bool) -> None:
        node = _syntax_tree(function)
        if decorated and not getattr(node, "decorator_list", None):
            raise Unstorable(f"'{name}' is wrapped in another function")
        # Defaults were evaluated when the function was made, as in `lambda completion, word=word: ...`.
        given = inspect.signature(function).parameters
        positional = [*node.args.posonlyargs, *node.args.args][::-1][: len(node.args.defaults)][::-1]
        node.args.defaults = [_default(given[arg.arg]) for arg in positional]
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        node.args.kw_defaults = [default and _default(given[arg.arg]) for arg, default in keywords]
        if isinstance(node, ast.Lambda):
            text = f"{name} = {ast.unparse(node)}"
        else:
            node.name = name
            text = ast.unparse(node)
        visible = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        try:
            used = dict.fromkeys(
                _global_names(compile(text, name, "exec", __future__.annotations.compiler_flag))
            )
        except SyntaxError as error:
            raise Unstorable(f"'{name}' cannot stand alone ({error.msg})") from None
        for other in filter(visible.__contains__, used):
            if not other.startswith("__"):
                self.define(other, visible[other])
        self.statements.append(text)


def _syntax_tree(function: FunctionType) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    places = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    found = []
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
                if min(part.lineno for part in [node, *node.decorator_list]) == code.co_firstlineno:
                    return node
            elif isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == (
                "<lambda>",
                node.lineno,
            ):
                start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
                found += [node] if all(start <= place <= end for place in places) else []
    if not found:
        raise Unstorable(f"the source of '{function.__name__}' was not found")
    return found[-1]  # of nested lambdas, the innermost


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _default(parameter: inspect.Parameter) -> ast.expr:
    return ast.parse(_literal(parameter.name, parameter.default), mode="eval").body


def _literal(name: str, value: Any) -> str:
    # Sorted, so that the same set gives the same file in every process.
    text = f"{{{', '.join(sorted(map(repr, value)))}}}" if type(value) is set and value else repr(value)
    with suppress(ValueError, SyntaxError, TypeError):
        if type(copy := ast.literal_eval(text)) is type(value) and copy == value:
            return text
    raise Unstorable(f"'{name}' is a {type(value).__name__}, which has no source")
