import json

from tests.doc_pages import ROOT
from tests.label_files import label_rows, write_csv


def test_the_notebook_goes_from_a_csv_to_the_hub(hub, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "rows.csv", label_rows(range(100, 400)))
    cells = json.loads((ROOT / "examples" / "colab.ipynb").read_text(encoding="utf-8"))["cells"]
    install, choices, *steps = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    names = {}
    exec(choices, names)
    assert (ROOT / names["DATA"].removeprefix("tunewright/")).is_file()
    names |= {"DATA": "rows.csv", "MODEL": tiny_model, "REPO": "acme/sorter"}
    for step in steps:
        exec(step, names)
    assert f"{hub.url}/acme/sorter" in capsys.readouterr().out
    assert "adapter_model.safetensors" in hub.repos["acme/sorter"].files
