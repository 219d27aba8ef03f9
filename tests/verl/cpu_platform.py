"""Gives verl a platform for the CPU, which it lacks. Every process that imports verl loads this."""

import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


class NoDevice:
    """Answers verl's calls about a GPU's memory and streams."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *arguments, **options: 0)

    def mem_get_info(self, *arguments):
        return 0, 0


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = NoDevice()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def set_device(self, index):
        pass

    def set_allocator_settings(self, settings):
        pass

    def communication_backend_name(self):
        return "gloo"


platform_manager.set_platform(Cpu())

# verl asks for "cpu:gloo,DEVICE:BACKEND", and PyTorch refuses a device that is named twice.
_init = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **options: _init("gloo", **options)
