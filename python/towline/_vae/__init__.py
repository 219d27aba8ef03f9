"""Adapts diffusers' VAEs to the engine's shared decodes, for `towline.parallelize_vae`.

This folder makes no plans. The engine's `plan_decode` (engine/vae/plan.hpp) chooses the mode and
lays out the tiles, from the facts that these modules gather:

- `decode` has `parallelize_vae`, and runs each decode as the engine has planned it.
- `adapters` hooks each kind of VAE, and reads its tile settings.
- `exact` runs an unchanged decoder on a band of rows, by the `rules` for each PyTorch function.
  It first tries the decoder on small latents, and on the placeholders of `shapes`.
- `weights` takes the checksum of the weights that the ranks compare.
"""
