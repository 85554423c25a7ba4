"""The old home of these two names."""

from workbench.launch._compile.binary import Binary
from workbench_kernels.disk_cache import folder

__all__ = ["Binary", "folder"]
