"""Source and binaries for each target."""
