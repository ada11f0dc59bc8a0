"""Source and binaries for each target."""

from pathlib import Path

SHARED_HEADERS = Path(__file__).parent / "native"  # that C and CUDA C both include


def read_files(*paths: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(paths)}
