"""Moves tensors between processes: agents, grants and peers, and collectives among ranks."""
