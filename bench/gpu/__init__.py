"""The parts of `./dev gpu-check`. `check` runs the others, each in a process of its own."""
