"""Adapts diffusers' VAEs to the engine's shared decodes, for `towline.parallelize_vae`.

The engine's `plan_decode` (engine/vae/plan.hpp) chooses the mode, from the facts that these modules
gather. None of them has code for one family of VAEs, apart from the tiles of `AutoencoderKL`.

- `decode` has `parallelize_vae`. `adapters` hooks a VAE, and `sharing` runs each of its calls.
- `exact` runs an unchanged model on `parts` of tensors, by the `rules` for each PyTorch function.
- `own_tiles` deals out the tiles that a VAE cuts itself.
- `weights` takes the checksum of the weights that the ranks compare.
"""
