"""The loop IR that every target prints, and the passes that fuse and order it."""
