"""What runs a step on each target."""
