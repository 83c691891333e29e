import pytest

from tunewright import InputError
from tunewright.run.recipe import load_recipe

RECIPE = 'task = "echo"\nsystem_prompt = "Précis."\n\n[[stages]]\nkind = "sft"\nbatch_size = 4\n'


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        RECIPE.encode("cp1252"),
        RECIPE.replace("task", "Task").replace("batch_size", "Batch-Size").encode(),
    ],
    ids=["bom", "utf-16", "windows", "spelling"],
)
def test_a_recipe_as_people_save_it_is_the_same_recipe(tmp_path, content):
    (tmp_path / "clean.toml").write_text(RECIPE)
    (tmp_path / "saved.toml").write_bytes(content)
    assert load_recipe(tmp_path / "saved.toml") == load_recipe(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model = “a”", "line 1.*straight quotes"),
        ('data = "C:\\Users\\me.csv"', "line 1.*forward slashes"),
        ("model = my-model", "line 1.*Put text in quotes"),
        ('modle = "a"', "Did you mean 'model'"),
        ('TASK = "a"', "gives a key twice"),
    ],
)
def test_a_slip_is_named(tmp_path, line, said):
    (tmp_path / "a.toml").write_text(f"{line}\n{RECIPE}")
    with pytest.raises(InputError, match=said):
        load_recipe(tmp_path / "a.toml")


def test_overrides_reach_settings_stages_and_options(tmp_path):
    (tmp_path / "a.toml").write_text(RECIPE + "epochs = 2\n")
    recipe = load_recipe(tmp_path / "a.toml", {"seed": "3", "sft.steps": 5, "options.target": "b"})
    assert (recipe.seed, recipe.options) == (3, {"target": "b"})
    assert recipe.stages[0].options == {"batch_size": 4, "steps": 5}


@pytest.mark.parametrize(("rate", "kept"), [(0.001, {}), (0.02, {"lr": 0.02})])
def test_a_published_recipe_of_format_1_leaves_its_fitted_options_open(tmp_path, rate, kept):
    fitted = f'rank = 16\nlr = {rate}\nfit_lr = true\nfrom_data = ["epochs", "rank"]\n'
    (tmp_path / "a.toml").write_text(RECIPE + fitted)
    assert load_recipe(tmp_path / "a.toml").stages[0].options == {"batch_size": 4} | kept
    assert load_recipe(tmp_path / "a.toml", {"sft.rank": 4}).stages[0].options["rank"] == 4
