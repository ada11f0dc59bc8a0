"""WGSL, for Vulkan and Metal."""
