"""Write docs/reference/ from the code, or check that it is current."""

from pathlib import Path

import click

from tools.reference import reference_pages

FOLDER = Path(__file__).parents[2] / "docs" / "reference"


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and fail if a page is out of date.")
@click.option("--folder", type=Path, default=FOLDER, help="Where the pages are.")
def main(check: bool, folder: Path) -> None:
    """Write the reference of commands, options and Python names."""
    pages = reference_pages()
    for thing in dict.fromkeys(thing for page in pages for thing in page.undocumented):
        click.echo(f"No docstring or help text: {thing}", err=True)
    wanted = {page.name: page.text() for page in pages}
    present = {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.md")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        raise click.ClickException(f"The reference is out of date ({', '.join(stale)}). Run `make docs`.")
    for name in stale:
        if name in wanted:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(wanted[name], encoding="utf-8", newline="\n")
        else:
            (folder / name).unlink()


if __name__ == "__main__":
    main()
