import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_of_the_five_packages(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in ROOT.glob("*/tunewright*/")
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and (package / "py.typed").exists()
    }
    assert "tunewright_tasks/should_respond/quickstart.toml" in expected
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected


def test_built_ins_name_no_private_module_of_the_core_in_a_string():
    private = re.compile(r"""["']tunewright\.\w+[.:]\w""")
    root = Path(__file__).parents[1]
    files = [
        path for name in ("plugins", "tasks", "backends", "publish") for path in (root / name).rglob("*.py")
    ]
    assert len(files) > 50 and not [path for path in files if private.search(path.read_text())]
