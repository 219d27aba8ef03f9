"""Works out which of a source's values each of a model's tensors gets, without moving any.

The model's own loader (`from_pretrained` or `load_state_dict`) is run on placeholders, which are
tensors with no data, and what it does to them is recorded. The record is lowered to the engine's
recipes and formulas, so that no Python runs when the tensors are fetched. A *source* is the
engine's name for a set of stored tensors: a version in a pool, a checkpoint, or tensors in memory.

Start at `record.py`. All of this folder runs on the thread that asked for the load, except that a
streamer's update may be recorded again on the thread that opens the model's next request.
"""
