"""Hashes all that a request feeds the model, and adjusts a request before it is prefilled."""

import hashlib
import re
from array import array
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.request import Request


def digest_prompt(config: VllmConfig, request: Request, tokens: int) -> str:
    """Hashes a prompt's start, so that a proxy's mix-up cannot pass one's pages as another's."""
    mask, embeddings = request.prompt_is_token_ids, request.prompt_embeds
    others = {
        "salt": request.cache_salt or "",
        "adapter": request.lora_request.lora_name if request.lora_request else "",
        "mask": b"" if mask is None else bytes(mask[:tokens]),
        "embeddings": b"" if embeddings is None else embeddings[:tokens],
        "media": [
            [each.modality, each.mm_position.offset, each.mm_position.length, _media(config, each)]
            for each in request.mm_features
            if each.mm_position.offset < tokens
        ],
    }
    digest = hashlib.sha256(array("q", request.all_token_ids[:tokens]))
    digest.update(MultiModalHasher.hash_kwargs("sha256", **others).encode())
    return digest.hexdigest()[:32]


def _media(config: VllmConfig, feature: MultiModalFeatureSpec) -> object:
    """Returns vLLM's hash of an image or the like, or its data if its name is not such a hash."""
    name = feature.mm_hash or feature.identifier
    settings = config.model_config.multimodal_config
    cached = settings is not None and settings.mm_processor_cache_gb > 0
    # With no cache to look in, vLLM only numbers the items. A client may also name them.
    hashed = re.fullmatch("[0-9a-f]{64,}", name) and (
        cached or config.cache_config.enable_prefix_caching
    )
    elsewhere = cached and settings.mm_processor_cache_type == "shm"
    if hashed or elsewhere or feature.data is None or feature.is_metadata_only:
        return name
    return dict(sorted(feature.data.get_data().items()))


def shorten_prompt(request: Request, tokens: int) -> None:
    """Makes a request that has not started end after the first `tokens` of its prompt."""
    if request.prompt_token_ids is not None:
        del request.prompt_token_ids[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    rehash_blocks(request)


def rename_media(request: Request, suffix: str) -> None:
    """Changes the names by which the encoder's cache knows the items of a new request."""
    request.mm_features = [
        replace(each, identifier=each.identifier + suffix, mm_hash=each.mm_hash or each.identifier)
        for each in request.mm_features
    ]
    rehash_blocks(request)


def rehash_blocks(request: Request) -> None:
    request.block_hashes.clear()
    request._prompt_embeds_per_block_hashes.clear()
    request.update_block_hashes()


def find_parent(request: Request) -> str | None:
    """Returns the id of the request with `n` above 1 that this one is a sample of, if any."""
    match = re.fullmatch(r"\d+_(.+)", request.request_id)
    return match[1] if match else None
