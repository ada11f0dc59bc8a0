"""A program as a PyTorch module."""

from lanec.base.extras import imported

imported("torch", "torch", "`lanec.nn`")

from .module import Module  # noqa: E402

__all__ = ["Module"]
