"""The tracer: Python and NumPy code, recorded as a `StepGraph`."""
