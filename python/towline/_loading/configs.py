"""Checks that a later version has the configuration that the model was built from."""

import json
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._common.errors import MismatchError

# Trainers and library releases rewrite these, and none of them changes what the model computes.
_BOOKKEEPING = {
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "gradient_checkpointing",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def _settings(model: Any, contents: bytes) -> dict[str, Any]:
    """Parses a config.json, and adds the library's defaults and current names.

    Different releases of a library save the same configuration differently.
    """
    saved: dict[str, Any] = json.loads(contents)
    if hasattr(model, "register_to_config"):
        return dict(model.config) | saved
    return dict(type(model.config).from_dict(saved).to_dict())


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    names = []
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if str(key).startswith("_") or key in _BOOKKEEPING:
            continue
        if key.endswith("_config") and isinstance(before, dict) and isinstance(after, dict):
            names += [f"{key}.{name}" for name in _differences(before, after)]
        elif json.dumps(before, sort_keys=True) != json.dumps(after, sort_keys=True):
            names.append(key)
    return names


def check_config(model: Any, first: bytes, chosen: Mapping[str, Any], source: _core.Source) -> None:
    """Refuses a source whose config.json differs from `first`, which `model` was built from.

    New weights cannot change a model's configuration. The settings in `chosen` are ignored, since
    the caller overrode them.
    """
    later = source.files().get("config.json", first)
    if later == first or "config" in chosen:
        return
    changed = _differences(_settings(model, first), _settings(model, later))
    if changed := [name for name in changed if name not in chosen]:
        raise MismatchError(
            f"the config.json of {source.describe()} differs from the model's in "
            f"{', '.join(changed)} (make the model anew with towline.from_pretrained, or pass "
            "strict=False to keep its configuration)"
        )
