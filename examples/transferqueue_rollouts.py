"""A Ray task puts ragged rollouts into TransferQueue, and the driver takes them out."""

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

import towline.integrations.transferqueue  # noqa: F401 - it registers the backend

KEYS = [f"rollout-{number}" for number in range(4)]


def roll_out() -> None:
    tq.init()  # This joins the queue that the driver began.
    rows = [torch.arange(length) for length in (3, 8, 1, 5)]
    fields = {
        "tokens": torch.nested.as_nested_tensor(rows, layout=torch.jagged),
        "reward": torch.tensor([0.5, 1.0, 0.0, 0.25]),
        "prompt": NonTensorStack(*(f"question {key}" for key in KEYS)),
    }
    tq.kv_batch_put(KEYS, "train", TensorDict(fields, batch_size=len(KEYS)))


def main() -> None:
    if not ray.is_initialized():
        ray.init()
    tq.init(OmegaConf.create({"backend": {"storage_backend": "Towline"}}))
    ray.get(ray.remote(num_cpus=0)(roll_out).remote())
    batch = tq.kv_batch_get(KEYS, "train")
    for prompt, tokens, reward in zip(
        batch["prompt"], batch["tokens"], batch["reward"], strict=True
    ):
        print(f"{prompt}: {tokens.tolist()} earned {reward}")
    tq.kv_clear(KEYS, "train")
    tq.close()


if __name__ == "__main__":
    main()
