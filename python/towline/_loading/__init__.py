"""Runs a model's own loader on tensors that hold no data, and records what it does to them."""
