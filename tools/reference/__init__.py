"""The generator of docs/reference/. It gives the same text on any machine."""

from tools.reference.commands import commands_page
from tools.reference.models import models_page
from tools.reference.options import options_page
from tools.reference.page import Page
from tools.reference.python import python_pages
from tunewright import Registry


def reference_pages() -> list[Page]:
    """Every page of the reference. Plugins from other packages are left out."""
    entries = [entry for entry in Registry.discover().entries if entry.distribution == "tunewright"]
    entries.sort(key=lambda entry: entry.plugin.name)
    return [commands_page(entries), options_page(entries), models_page(), *python_pages()]
