"""Tensors and their memory: arenas, safetensors files, slices, views and a module's tensors."""
