"""Replaces an object's attributes for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overriding(target: object, **values: object) -> Iterator[None]:
    """Sets attributes of `target` until the block ends."""
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)
