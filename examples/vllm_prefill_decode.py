"""One vLLM engine prefills and another decodes. Both read their weights from a pool.

    towline serve gpt2=gpt2/ &
    python examples/vllm_prefill_decode.py --model gpt2/

This script does what `vllm_proxy.py` does between two `vllm serve`s.
"""

import argparse
import json
import sys
from typing import Any

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

PROMPT = "A tug takes the line from the ship, and brings her slowly up the river to her berth. " * 7


def start(role: str, arguments: argparse.Namespace) -> Any:
    connector = KVTransferConfig(
        kv_connector="TowlineConnector",
        kv_connector_module_path="towline.integrations.vllm",
        kv_role=role,
    )
    return LLM(
        arguments.model,
        load_format="towline",
        model_loader_extra_config={"pool": arguments.pool, "name": arguments.name},
        kv_transfer_config=connector,
        **{"gpu_memory_utilization": 0.4, **arguments.engine},
    )


def generate(engine: Any, tokens: int, params: dict[str, Any] | None = None) -> Any:
    extra = {"kv_transfer_params": params}
    sampling = SamplingParams(temperature=0, max_tokens=tokens, extra_args=extra)
    return engine.generate(PROMPT, sampling, use_tqdm=False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="for all but the weights")
    parser.add_argument("--pool", default="127.0.0.1:7700")
    parser.add_argument("--name", default="gpt2", help="of the weights in the pool")
    parser.add_argument("--engine", type=json.loads, default={}, help="more for LLM(), as JSON")
    arguments = parser.parse_args()
    prefill, decode = start("kv_producer", arguments), start("kv_consumer", arguments)

    params = generate(prefill, 1, {"do_remote_decode": True}).kv_transfer_params
    if params is None:
        sys.exit("prefill had nothing to hand off: give it a smaller `block_size`")
    # This is removed only so that decode reports its own count below.
    del params["remote_prefill_cached_tokens"]
    result = generate(decode, 16, params)

    print(f"decode pulled {result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens")
    print(f"it went on with {result.outputs[0].text!r}")
    if result.outputs[0].token_ids != generate(prefill, 16).outputs[0].token_ids:
        sys.exit("one engine alone gives other tokens")
    print("these are the same tokens as from one engine")


if __name__ == "__main__":
    main()
