"""A package that adds a layout, found through its entry point as anyone else's would be."""

import json

from tunewright import Registry, check_data, convert_data

MODULE = """
from tunewright import Plugin, hookimpl
from tunewright.dataset import Layout, LayoutRow


class Arrows(Layout):
    @staticmethod
    def recognises(source):
        return source.path.suffix == ".arrows"

    def records(self, source):
        return filter(None, source.lines())

    def read(self, record):
        text, label = record.split(" => ")
        return LayoutRow({"text": text}, {"label": label}, "they are unsure." if label == "?" else None)


class Helpdesk(Layout):
    @staticmethod
    def recognises(source):
        return {"ticket", "routing"} <= source.fields

    def read(self, record):
        return LayoutRow({"text": record["ticket"]["body"]}, {"desks": record["routing"]})


@hookimpl
def register_layouts():
    return [Plugin("arrows", Arrows), Plugin("helpdesk", Helpdesk)]
"""


def test_a_package_adds_layouts_that_are_found_by_extension_and_by_fields(tmp_path, monkeypatch):
    (tmp_path / "my_layouts.py").write_text(MODULE)
    (info := tmp_path / "my_layouts-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-layouts\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tunewright]\nmine = my_layouts\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry.discover()

    (arrows := tmp_path / "a.arrows").write_text("I paid twice => billing\nHm => ?\nNo arrow\n")
    report = check_data(arrows, registry=registry)
    assert (report["layout"], report["usable"], report["problems"][0]["line"]) == ("arrows", 1, 3)
    assert report["warnings"] == ["1 row is left out: they are unsure."]

    (export := tmp_path / "a.jsonl").write_text(json.dumps({"ticket": {"body": "Hi"}, "routing": ["bug"]}))
    [row] = convert_data(export, registry=registry)
    assert [message["content"] for message in row["messages"]] == ["Hi", "bug"]
