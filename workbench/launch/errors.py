"""What a launch raises and warns."""

from workbench.device import DeviceError


class AliasingError(ValueError):
    """A written array shares memory with another argument, or with itself."""


class CaptureError(RuntimeError):
    """A graph's replay would skip something that the captured code does."""


class CompileError(TypeError):
    """The kernel does not compile for these arguments. `details` holds the compiler's own, longer message."""

    details = ""


class LintError(ValueError):
    """A lint at level "deny" fired."""


class SimulatorError(DeviceError):
    """The launch needs a GPU: the simulator cannot run it."""


class LintWarning(UserWarning):
    """A lint at level "warn" fired."""


class RecompileWarning(UserWarning):
    """Nearly every launch of a kernel needs a new variant."""
