"""Holds what every other folder uses: the errors, the checks on arguments, and closing at exit."""
