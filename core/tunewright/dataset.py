"""What a plugin needs to add a layout of files, or a shape of answers. These names are public."""

from tunewright.data.layouts import Layout, LayoutRow
from tunewright.data.reader import Source
from tunewright.play.shape import Match, Shape, Tally, Targets

__all__ = ["Layout", "LayoutRow", "Match", "Shape", "Source", "Tally", "Targets"]
