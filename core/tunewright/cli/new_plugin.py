import re
import shlex
from pathlib import Path

import click
from jinja2 import Environment, PackageLoader, StrictUndefined

from tunewright.base.errors import InputError
from tunewright.base.files import write_atomic
from tunewright.base.terminal import print_json, printable
from tunewright.cli.flags import json_flag
from tunewright.host.registry import Registry

NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
OWN_PACKAGES = ("plugins", "tasks", "backends", "publish")


@click.command()
@click.argument("name")
@click.option("--out", type=Path, metavar="DIR", help="The folder to create. By default tunewright-NAME.")
@json_flag
@click.pass_obj
def command(registry: Registry, name: str, out: Path | None, as_json: bool) -> None:
    """Create a plugin package with a working task and reward, both called NAME, and their tests."""
    if not NAME.fullmatch(name):
        raise InputError(f"'{name}' cannot name a package. Use lower-case words and hyphens, as in my-task.")
    stem = name.replace("_", "-").removeprefix("tunewright-")
    if stem in OWN_PACKAGES or name in (*registry.names("task"), *registry.names("reward")):
        raise InputError(f"The name '{name}' is taken by an installed plugin. Pick another.")
    distribution = f"tunewright-{stem}"
    module, root = distribution.replace("-", "_"), (out or Path(distribution)).expanduser()
    files = {
        "pyproject.toml": root / "pyproject.toml",
        "README.md": root / "README.md",
        "plugin.py": root / "src" / module / "__init__.py",
        "test.py": root / "tests" / f"test_{module}.py",
    }
    for path in (root, *files.values()):
        if path.is_file():
            raise InputError(f"{path} exists, and is never overwritten. Pick another --out.")
    loader = PackageLoader("tunewright.cli", "scaffold")
    templates = Environment(loader=loader, undefined=StrictUndefined, keep_trailing_newline=True)
    for template, path in files.items():
        values = {"name": name, "distribution": distribution, "module": module}
        write_atomic(path, templates.get_template(f"{template}.jinja").render(values))
    if as_json:
        print_json({"task": name, "distribution": distribution, "files": list(map(str, files.values()))})
        return
    where = shlex.quote(str(root.absolute()))
    steps = [
        f"pip install -e {where}",
        f"pytest {where}",
        f"tunewright train --task {name} --out runs/{name}",
    ]
    click.echo(printable("\n  ".join([f"The task is in {files['plugin.py']}. Next:", *steps])))
