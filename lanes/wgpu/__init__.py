"""The `wgpu` back end."""
