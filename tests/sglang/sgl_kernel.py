"""Stands in for SGLang's compiled kernels, which it imports even where it runs plain PyTorch."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **options):
        raise NotImplementedError(f"the tests have no kernel {name}")

    return refuse
