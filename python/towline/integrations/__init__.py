"""Connects Towline to other systems. Each module needs its system to be installed."""
