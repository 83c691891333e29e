"""The pages of Python names. They are read from the source, so no library's version shows in them."""

import ast
import importlib.util
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tunewright
from tools.reference.page import Page, link, prose

Function = ast.FunctionDef | ast.AsyncFunctionDef
OTHER_MODULES = ("tunewright_publish", "tunewright_tasks.should_respond")
SHOWN_SPECIAL_METHODS = ("__call__",)


@dataclass(frozen=True)
class Definition:
    """A function, class or assignment in the source."""

    module: str
    name: str
    node: ast.stmt
    docstring: str | None

    def source(self) -> str:
        """An assignment as it is written, or the header of a function or class."""
        node, lines = self.node, _source(self.module).splitlines()
        if not isinstance(node, Function | ast.ClassDef):
            return textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
        first = node.body[0]
        start = min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", ()))])
        header = [*lines[node.lineno - 1 : start - 1], lines[start - 1][: first.col_offset]]
        code = [line.partition("  # ")[0] for line in header if line.strip()[:1] not in ("", "#")]
        marks = [f"@{mark}" for mark in map(ast.unparse, node.decorator_list) if "(" not in mark]
        return "\n".join([*marks, textwrap.dedent("\n".join(code)).rstrip(": ")])


def python_pages() -> list[Page]:
    """A page for `tunewright`, for each of its modules that declares `__all__`, and for `OTHER_MODULES`."""
    packages = [f"tunewright.{found.name}" for found in pkgutil.iter_modules(tunewright.__path__)]
    modules = ["tunewright", *sorted(p for p in packages if _public_names(p)), *OTHER_MODULES]
    return [_module_page(module, modules) for module in modules]


def _module_page(module: str, modules: list[str]) -> Page:
    page, names = Page(f"{module}.md"), sorted(_public_names(module), key=lambda name: (name.lower(), name))
    others = ", ".join(f"[`{other}`]({other}.md)" for other in modules if other != module)
    page.add(f"# `{module}`", page.described(module, ast.get_docstring(_tree(module))))
    page.add(f"The other public modules are {others}.", ", ".join(map(link, names)))
    for name in names:
        found = _find(module, name)
        assert found is not None, f"{module}.__all__ lists {name}, whose definition was not found"
        page.add(f"## {name}")
        if isinstance(found.node, ast.ClassDef):
            _add_class(page, found)
        else:
            page.add(_code(found.source()), page.described(_place(found), found.docstring))
    return page


def _add_class(page: Page, cls: Definition) -> None:
    members = [m for m in _members(cls) if not m.name.startswith("_") or m.name in SHOWN_SPECIAL_METHODS]
    outline = [
        member.source() + (f'\n"""{member.docstring}"""' if member.docstring else "")
        for member in _members(cls)
        if member.name == "__init__" or (member in members and not isinstance(member.node, Function))
    ]
    body = textwrap.indent("".join(f"\n{part}" for part in outline), "    ")
    page.add(_code(cls.source() + (":" if body else "") + body), page.described(_place(cls), cls.docstring))
    for method in members:
        if isinstance(method.node, Function):
            page.add(f"### `{cls.name}.{method.name}`", _code(method.source()))
            inherited = _inherited_docstring(cls, method.name)
            if method.docstring or not inherited:
                page.add(page.described(f"{_place(cls)}.{method.name}", method.docstring))
            else:
                page.add(prose(inherited))


def _inherited_docstring(cls: Definition, name: str) -> str | None:
    assert isinstance(cls.node, ast.ClassDef)
    for written in cls.node.bases:
        base = _find(cls.module, ast.unparse(written).partition("[")[0])
        if base and isinstance(base.node, ast.ClassDef):
            own = next((member.docstring for member in _members(base) if member.name == name), None)
            if docstring := own or _inherited_docstring(base, name):
                return docstring
    return None


def _members(cls: Definition) -> list[Definition]:
    assert isinstance(cls.node, ast.ClassDef)
    return list(_definitions(cls.module, cls.node.body))


def _definitions(module: str, body: list[ast.stmt]) -> Iterator[Definition]:
    """What a module or class defines. The docstring of an assignment is the string below it."""
    for node, below in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, Function | ast.ClassDef):
            yield Definition(module, node.name, node, ast.get_docstring(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            text = below.value if isinstance(below, ast.Expr) else None
            docstring = inspect.cleandoc(str(text.value)) if isinstance(text, ast.Constant) else None
            for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                yield Definition(module, ast.unparse(name), node, docstring)


def _find(module: str, name: str) -> Definition | None:
    """The definition of a name, following imports and aliases within Tunewright."""
    found = {d.name: d for d in _definitions(module, _tree(module).body)}.get(name)
    if found and not found.docstring and isinstance(value := getattr(found.node, "value", None), ast.Name):
        return Definition(module, name, found.node, f"Another name for `{value.id}`.")
    if found:
        return found
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("tunewright"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(node.module, alias.name)
    return None


def _public_names(module: str) -> list[str]:
    declared = [d.node for d in _definitions(module, _tree(module).body) if d.name == "__all__"]
    return [
        name for node in declared if isinstance(node, ast.Assign) for name in ast.literal_eval(node.value)
    ]


def _place(found: Definition) -> str:
    return f"name {found.module}.{found.name}"


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


@cache
def _source(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).read_text(encoding="utf-8")


@cache
def _tree(module: str) -> ast.Module:
    return ast.parse(_source(module))
