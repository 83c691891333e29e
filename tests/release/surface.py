"""Describe what programs and plugins can rely on, and say what a later description has lost.

A description maps the name of each thing, such as "flag train --lr", to the facts about it.
"""

import ast
import importlib
import inspect
import textwrap
from functools import cache
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

import click

from tunewright import Plugin, Registry, hookimpl

PACKAGES = ("tunewright", "tunewright.testing", "tunewright_publish", "tunewright_tasks.should_respond")
HOOKS = (
    *("register_tasks", "register_rewards", "register_judges", "register_backends", "register_sandboxes"),
    *("register_trackers", "register_publishers", "register_stages", "register_recipes", "register_commands"),
)
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__contains__"}


def describe_python():
    """Every name in the packages' `__all__`, with its members and parameters."""
    things = {}
    for package in map(importlib.import_module, PACKAGES):
        names = [name for name in package.__all__ if hasattr(package, name)]
        things |= {f"{package.__name__}.{name}": getattr(package, name) for name in names}
    classes = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
    found = {}
    for name, thing in things.items():
        if name in classes:
            found[f"python {name}"] = describe_class(thing, classes)
            found |= {f"python {name}.{member}": facts for member, facts in members(thing).items()}
        elif inspect.isfunction(thing):
            found[f"python {name}"] = describe_function(thing)
        else:
            found[f"python {name}"] = present(choices=literal_values(thing))
    return found


def describe_class(cls, public_classes):
    is_protocol = getattr(cls, "_is_protocol", False)
    bases = [name for name, base in public_classes.items() if base in cls.__mro__[1:]]
    bases += [base.__name__ for base in cls.__mro__[1:-1] if base.__module__ == "builtins"]
    # Whoever implements a protocol inherits nothing, so all of its members are abstract.
    facts = {"abstract": sorted(members(cls) if is_protocol else getattr(cls, "__abstractmethods__", ()))}
    if not is_protocol and (inspect.isfunction(cls.__init__) or "__new__" in vars(cls)):
        facts["parameters"] = parameters(cls)
    return facts | present(bases=bases)


def describe_function(function):
    return {"parameters": parameters(function), "async": inspect.iscoroutinefunction(function)}


def parameters(function):
    """As in a signature, without types or default values: ["a", "/", "b=", "*", "c", "**d"]."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "").replace(",", "").split()


def members(cls):
    """Methods, properties, fields and the attributes that methods set, apart from those of libraries."""
    names = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("tunewright"):
            names |= {*vars(owner), *inspect.get_annotations(owner), *attributes_set(owner)}
    found = {}
    for name in sorted(n for n in names if not n.startswith("_") or n in SPECIAL_METHODS):
        member = inspect.getattr_static(cls, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        found[name] = describe_function(getattr(cls, name)) if is_method else {}
    return found


@cache
def attributes_set(cls):
    # Reading each method is far quicker than inspect's search for a class's source.
    methods = [inspect.unwrap(m) for m in vars(cls).values() if inspect.isfunction(m)]
    return {
        node.attr
        for method in methods
        if method.__code__.co_filename.endswith(".py")  # a dataclass's own methods have no source
        for node in ast.walk(ast.parse("if True:\n" + textwrap.indent(inspect.getsource(method), " ")))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "self"
    }


def literal_values(annotation):
    """The values that `Literal[...]` or `Literal[...] | None` allows, else None."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    kinds = [kind for kind in get_args(annotation) if kind is not type(None)]
    return literal_values(kinds[0]) if len(kinds) == 1 else None


def describe_hooks():
    """The kind of plugin that each hook registers."""
    found = {}
    for hook in HOOKS:
        registry = Registry()
        registry.register(SimpleNamespace(**{hook: hookimpl(lambda: [Plugin("probe", object)])}), "probe")
        found |= {f"hook {hook}": {"kind": entry.kind} for entry in registry.entries}
    return found


def describe_plugins(registry):
    """The built-in plugins with their `-o` options, and the commands with their flags."""
    found = {}
    for entry in registry.entries:
        if entry.distribution != "tunewright":
            continue
        name = f"{entry.kind} {entry.plugin.name}"
        if entry.kind == "command":
            found |= describe_command(entry.plugin.name, entry.plugin.load())
            continue
        fields = {f.alias or key: f for key, f in entry.plugin.options_model().model_fields.items()}
        found[f"plugin {name}"] = {"required": [key for key, field in fields.items() if field.is_required()]}
        for key, field in fields.items():
            found[f"option {name} {key}"] = present(choices=literal_values(field.annotation))
    return found


def describe_command(name, command):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    flags = [p for p in command.params if isinstance(p, click.Option)]
    places = {f"argument {place}": argument for place, argument in enumerate(arguments, 1)}
    required = [place for place, argument in places.items() if argument.required]
    found = {f"command {name}": {"required": required + [flag.opts[-1] for flag in flags if flag.required]}}
    for place, argument in places.items():
        found[f"command {name} {place}"] = present(repeats=argument.nargs == -1)
    for flag in flags:
        choices = list(getattr(flag.type, "choices", ()))
        facts = present(choices=choices, repeats=flag.multiple, variable=flag.envvar)
        for spelling in flag.opts + flag.secondary_opts:
            found[f"flag {name} {spelling}"] = facts | {"takes_value": not flag.is_flag}
    return found


def present(**facts):
    return {name: value for name, value in facts.items() if value}


def breaks(released, current):
    """A sentence for each change that would break something written against `released`."""
    found = []
    for name, facts in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact, old in facts.items():
            found += [f"{name}: {change}" for change in fact_breaks(fact, old, current[name].get(fact))]
    return found


def fact_breaks(fact, old, new):
    if fact == "parameters" and new is not None:
        return parameter_breaks(old, new)
    if fact in ("abstract", "required"):
        return [f"{name} is newly {fact}" for name in new or () if name not in old]
    if fact == "choices" and new is None:  # any value is taken now
        return []
    if fact in ("choices", "bases", "keys"):
        return [f"{name} is no longer among its {fact}" for name in old if name not in (new or ())]
    return [] if new == old else [f"{fact} was {old} and is now {new}"]


def parameter_breaks(old, new):
    before, now = ways_to_pass(old), ways_to_pass(new)
    found = [f"no longer takes {way}" for way in before if way not in now]
    was_required = {way for way, (_, required) in before.items() if required}
    still_required = {now[way][0] for way in was_required if way in now}
    newly_required = {name for name, required in now.values() if required} - still_required
    return found + [f"{name} is newly required" for name in sorted(newly_required)]


def ways_to_pass(parameters):
    """Each way to pass an argument, with the parameter that takes it and whether that is required."""
    ways, position, keyword_only = {}, 0, False
    last_unnamed = parameters.index("/") if "/" in parameters else 0
    for index, parameter in enumerate(parameters):
        name = parameter.rstrip("=")
        if name.startswith("**"):
            ways["further keywords"] = name, False
        elif name.startswith("*"):
            keyword_only = True
            if name != "*":
                ways[f"further arguments after {position}"] = name, False
        elif name != "/":
            unnamed = index < last_unnamed or name == "self"
            if not unnamed:
                ways[f"the keyword {name}"] = name, name == parameter
            if not keyword_only:
                position += 1
                ways[f"{'a value' if unnamed else name} in position {position}"] = name, name == parameter
    return ways
