"""Loads a new version of the weights in place, into a model that is serving."""
