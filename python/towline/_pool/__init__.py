"""The client of a weight pool, which publishes and reads versions of named weights."""
