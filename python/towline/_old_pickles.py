"""Lets pickles that earlier releases wrote, such as a `torch.save` of a whole model, still load.

A pickle names each class and function by its module. This module makes the old module names lead to
where those classes and functions are now. The package imports it once.
"""

import sys

from . import _pool
from ._model import hooks
from ._offload import deferred
from ._pool.pool import NodeInfo, VersionInfo
from ._storage import slices

_MOVED = {"_deferred": deferred, "_hooks": hooks, "_slices": slices, "_streamer": hooks}
sys.modules.update({f"towline.{old}": module for old, module in _MOVED.items()})
vars(_pool).update(NodeInfo=NodeInfo, VersionInfo=VersionInfo)
