"""Source and binaries for each target."""

from pathlib import Path

SHARED_HEADERS = Path(__file__).parent / "native"  # that C and CUDA C both include
