"""The tracer: Python and NumPy code, recorded as a `StepGraph`."""

from . import numpy_names
from .traced import Traced

# NumPy's functions are written on `Traced`, which hands its operators and methods to them. This ties the two together.
Traced.dispatch = numpy_names
