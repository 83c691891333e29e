"""Users' files to examples: reading, layouts, splits and leakage."""

from tunewright.data.rows import ReadOptions

__all__ = ["ReadOptions"]
