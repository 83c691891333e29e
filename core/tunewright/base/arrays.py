"""The array type that passes between the core and the backends."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
"""A NumPy array of float32 values."""
