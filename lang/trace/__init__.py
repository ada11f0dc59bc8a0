"""The tracer: Python and NumPy code, recorded as a `StepGraph`."""

from . import numpy_names
from .traced import Dispatch, Traced

# NumPy's functions are written on `Traced`, which hands its operators and methods to them. This ties the two together.
Traced.dispatch = Dispatch(numpy_names.call_ufunc, numpy_names.call_function, numpy_names.call_method)
