"""Manages tensors and their memory: arenas, safetensors files, slices, views and modules."""
