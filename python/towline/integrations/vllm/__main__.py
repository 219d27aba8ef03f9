"""Links PATH to a folder for vLLM, with a model's configuration and tokenizer from a pool."""

import argparse
import os
import sys
from pathlib import Path

from ..._common.errors import Error, InvalidArgumentError
from ._folder import model_folder, origin_of


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m towline.integrations.vllm", description=__doc__)
    parser.add_argument("name", metavar="NAME", help="the checkpoint's name in the pool")
    parser.add_argument("path", metavar="PATH", type=Path, help="the link to make or replace")
    parser.add_argument("--pool", help="its address (default TOWLINE_POOL, or 127.0.0.1:7700)")
    arguments = parser.parse_args(argv)
    path = arguments.path
    try:
        if path.exists() and not (path.is_symlink() and origin_of(str(path))):
            raise InvalidArgumentError(f"{path} exists, and is not a link that this command made")
        link = path.with_name(f".{path.name}.{os.getpid()}")
        link.symlink_to(Path(model_folder(arguments.name, arguments.pool)).absolute())
        link.replace(path)
    except (Error, OSError) as error:
        sys.exit(f"towline: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
