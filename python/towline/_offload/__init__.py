"""Runs or trains a model with only some of its blocks in memory, and streams the rest."""
