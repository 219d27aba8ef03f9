# CMake writes the module.

VERSION: str
