"""The table of model families."""

from tools.model_families import FAMILIES
from tools.reference.page import Page


def models_page() -> Page:
    page = Page("models.md")
    page.add(
        "# Model families",
        "`make test-manual` trains a tiny random model of each family until it knows three labels. It then "
        "requires the same answers from `eval`, `predict`, `serve`, stock PEFT and the merged export, and "
        "from MLX and GGUF where the table says yes. [Training](../training.md#choose-a-model) has the rest.",
        "The MLX column is for a model as transformers saves it. A copy that was converted for MLX may load "
        "where this says no.",
    )
    rows = [
        [
            family.name,
            f"`{family.architecture}`",
            "its own" if family.template else "ChatML, as a stand-in",
            *("yes" if has else "no" for has in (family.fast, family.mlx, family.gguf)),
        ]
        for family in FAMILIES
    ]
    page.add_table(["Family", "Type", "Chat template in the test", "Fast path", "MLX", "GGUF"], rows)
    return page
