"""What every layer needs: errors, text, the build cache, progress, and the machine."""
