"""Version 1 of the records, as the releases c8bfd70 and bfa7fd9 wrote them, read as version 2 in memory.

This is the only module that knows an old default. Its functions take and return plain JSON values.
"""
