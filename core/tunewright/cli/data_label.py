from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.cli.flags import judge_flags
from tunewright.cli.rank import judged_file_flags
from tunewright.cli.tables import print_line
from tunewright.host.registry import Registry
from tunewright.operations.label import label_file


@click.command()
@click.argument("file")
@judge_flags
@click.option("--task", metavar="NAME", help="Take the labels and their rules from this task.")
@click.option("--labels", metavar="A,B,...", help="The allowed labels, without a task.")
@click.option("--rubric", metavar="FILE", help="A text that says what each label means.")
@click.option("--field", metavar="NAME", help="Where the label goes. Default label, or the task's own.")
@click.option("--agent", metavar="NAME", help="FILE is a chat log of this agent, one message a row.")
@click.option("--history", type=int, help="Messages in each row made from a chat log. Default 6.")
@judged_file_flags
@click.pass_obj
def command(registry: Registry, /, file: str, as_json: bool, **values: Any) -> None:
    """Have a judge label the rows of FILE, and mark them model-labelled. Run it again to resume."""
    summary = label_file(file, registry=registry, **values)
    if as_json:
        print_json(summary)
        return
    lines = [f"The judge labelled {summary['labelled']} of {summary['rows']} rows."]
    lines += [f"  {count:>6}  {label}" for label, count in summary["labels"].items()]
    if summary["already_labelled"]:
        lines.append(f"{summary['already_labelled']} more had a label, and keep it.")
    print_line("\n".join([*lines, f"Written to {summary['out']}"]))
