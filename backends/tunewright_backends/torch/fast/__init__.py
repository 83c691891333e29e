"""The fast path: our own decoder over transformers' weights, for the models of `families.py`.

Sequences are laid out as a tree, so a token that several of them share is computed once: in a training
pass, in a sampling step, and across turns and requests. Every result equals the plain path's.
"""

from tunewright_backends.torch.fast.engine import FastEngine
from tunewright_backends.torch.fast.families import is_supported

__all__ = ["FastEngine", "is_supported"]
