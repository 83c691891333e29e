"""Folders and Hub datasets, laid out by the real `datasets` client."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tunewright import InputError, Settings, convert_data, read_rows
from tunewright.data import sources
from tunewright.data.splits import split_sources

SHA = "a" * 40
CARD = "---\n{}\n---\nTickets.\n"


def rows(name, count=2, label="x"):
    return "".join(json.dumps({"text": f"{name} {n}", "label": label}) + "\n" for n in range(count))


def names(source):
    return sorted({text.split()[0] for text in read_rows(source, lambda row, _: row["text"])})


@pytest.fixture
def folder(tmp_path):
    def write(files):
        root = tmp_path / "my [test] data"
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(content)
        return str(root)

    return write


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves files as the dataset acme/tickets, on this machine."""
    import datasets
    import huggingface_hub
    from huggingface_hub import constants

    served = {}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            inner = path.partition(SHA)[2].strip("/")
            if "acme/tickets" not in path or not served:
                return self.answer(404, "", "RepoNotFound")
            if "/tree/" in path:
                found = self.listing(inner, "recursive=true" in self.path.lower())
                return self.answer(200, json.dumps(found)) if found else self.answer(404, "", "EntryNotFound")
            if "/resolve/" in path:
                return (
                    self.answer(200, served[inner])
                    if inner in served
                    else self.answer(404, "", "EntryNotFound")
                )
            return self.answer(200, json.dumps({"id": "acme/tickets", "sha": SHA}))

        do_HEAD = do_GET

        def do_POST(self):
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in self.listing("", True) if f"paths={entry['path']}&" in f"{asked}&"]
            self.answer(200, json.dumps(found))

        def listing(self, under, recursive):
            folders = {name.rsplit("/", n)[0] for name in served for n in range(1, name.count("/") + 1)}
            return [
                {"type": "file" if name in served else "directory", "path": name, "oid": SHA}
                | {"size": len(served.get(name, ""))}
                for name in sorted({*served, *folders})
                if name.rpartition("/")[0] == under or (recursive and name.startswith(under and f"{under}/"))
            ]

        def answer(self, status, body, error=""):
            self.send_response(status)
            headers = {"X-Repo-Commit": SHA, "ETag": f'"{abs(hash(body))}"', "X-Error-Code": error}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode() * (self.command != "HEAD"))

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def forget():
        sources._hub_dataset.cache_clear()
        huggingface_hub.HfFileSystem.clear_instance_cache()

    def serve(files):
        served.update(files)
        return "acme/tickets"

    forget()
    yield serve
    forget()
    server.shutdown()
    server.server_close()


CONFIGS = "configs:\n- config_name: en\n  data_dir: en\n- config_name: fr\n  data_dir: fr"
LAYOUTS = {
    "a folder for each configuration": (
        {"README.md": CARD.format(CONFIGS), "en/train.jsonl": rows("en"), "fr/train.jsonl": rows("fr")},
        {"/en": ["en"], "/fr:train": ["fr"]},
    ),
    "a star stays in its folder": (
        {
            "README.md": CARD.format("configs:\n- config_name: default\n  data_files: '*.jsonl'"),
            "a.jsonl": rows("a"),
            "old/b.jsonl": rows("b"),
        },
        {"": ["a"]},
    ),
    "splits with names of their own": (
        {f"data/{name}-00000-of-00001.jsonl": rows(name) for name in ("train_sft", "train_gen", "hard")},
        {":train_sft": ["train_sft"], ":hard": ["hard"]},
    ),
    "splits of two formats": (
        {"train.jsonl": rows("a"), "evaluation.csv": "text,label\nb,x\n", "dev.jsonl": rows("c")},
        {"": ["a"], ":test": ["b"], ":dev": ["c"]},
    ),
    "capitals": ({"Train.jsonl": rows("a"), "Test.jsonl": rows("b")}, {"": ["a"], ":test": ["b"]}),
    "rows beside a test file": (
        {"data.jsonl": rows("a"), "test.jsonl": rows("b")},
        {"": ["a"], ":test": ["b"]},
    ),
}


@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_is_read_from_its_own_files(request, place, layout):
    files, expected = LAYOUTS[layout]
    source = request.getfixturevalue(place)(files)
    assert {part: names(source + part) for part in expected} == expected


def test_a_configuration_or_split_that_is_not_clear_is_asked_for(hub):
    source = hub(LAYOUTS["a folder for each configuration"][0])
    with pytest.raises(InputError, match="as acme/tickets/CONFIG. Known: en, fr"):
        names(source)
    with pytest.raises(InputError, match="has no split 'test'.*Known: train"):
        names(f"{source}/en:test")
    with pytest.raises(InputError, match="did not load from the Hugging Face Hub"):
        names("acme/other")


def test_a_dataset_that_was_read_once_is_read_offline(hub, monkeypatch):
    source = hub({"train.jsonl": rows("a"), "test.jsonl": rows("b")})
    assert names(source) == ["a"]
    sources._hub_dataset.cache_clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert names(source) == ["a"]
    with pytest.raises(InputError, match="did not load"):
        names(f"{source}:test")


def test_a_file_of_no_split_is_named(folder, caplog):
    assert names(folder({"train.jsonl": rows("a"), "notes.jsonl": rows("b")})) == ["a"]
    assert "notes.jsonl belongs to no split" in caplog.text


def test_classes_get_the_names_on_the_card_and_a_hidden_test_split_is_not_used(folder, registry, caplog):
    features = "dataset_info:\n  features:\n  - name: text\n    dtype: string\n  - name: label\n    dtype:\n"
    features += "      class_label:\n        names:\n          '0': bad\n          '1': good"
    files = {"train.jsonl": rows("a", label=1), "dev.jsonl": rows("b", label=0)}
    source = folder(files | {"test.jsonl": rows("c", label=-1), "README.md": CARD.format(features)})
    assert [row["messages"][1]["content"] for row in convert_data(source, registry=registry)] == ["good"] * 2
    assert list(split_sources(Settings(data=source))) == ["train", "validation"]
    assert "has no answers" in caplog.text


def test_a_dataset_saved_to_disk_is_read(tmp_path):
    from datasets import ClassLabel, Dataset, DatasetDict

    part = Dataset.from_dict({"text": ["a"], "label": [1]}).cast_column(
        "label", ClassLabel(names=["no", "yes"])
    )
    DatasetDict(train=part, test=part).save_to_disk(tmp_path)
    assert list(read_rows(tmp_path, lambda row, _: row)) == [{"text": "a", "label": "yes"}]
