# CMake writes the module.

VERSION: str
TORCH_VERSION: str
