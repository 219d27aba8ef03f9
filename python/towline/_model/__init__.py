"""Keeps each call of a model on one version of its weights.

A *request* is a call during which the weights must not change. The engine's `ModelGuard` makes
requests and changes wait for each other. A *gate* is a wrapper around a module's call, a method or
a compiled graph, which opens a request for as long as that call runs. A model is *whole* when all
of its tensors hold one version, and *torn* when a change has failed halfway.
"""
