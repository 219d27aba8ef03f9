"""Hands a request's KV pages from a prefill worker to a decode worker."""
