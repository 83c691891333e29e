"""Users' files to examples: reading, layouts, splits and leakage."""
