"""Towline inside other systems. Each module needs that system installed."""
