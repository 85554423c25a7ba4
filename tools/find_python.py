"""Print a Python that the workbench installs on, or say why there is none. It runs before anything is installed."""

import platform
import shutil
import subprocess
import sys

OLDEST, NEWEST = (3, 11), (3, 14)  # numba-cuda has no wheel for a later one
INTEL_MAC = (
    "Numba has no wheel for a Mac with an Intel processor, or for an Intel build of Python. "
    "On Apple silicon, name an arm64 Python, as in: make PYTHON=/opt/homebrew/bin/python3.13"
)


def find_python() -> str:
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(INTEL_MAC)
    if OLDEST <= sys.version_info[:2] <= NEWEST:
        return sys.executable
    for minor in range(NEWEST[1], OLDEST[1] - 1, -1):
        # pyenv leaves a command for each version, even for one that is not selected and does not run.
        if (path := shutil.which(f"python3.{minor}")) and not subprocess.call(
            [path, "-c", ""], stderr=subprocess.DEVNULL
        ):
            return path
    sys.exit(
        f"This is Python {sys.version_info[0]}.{sys.version_info[1]}, and the workbench needs 3.{OLDEST[1]} to "
        f"3.{NEWEST[1]}. Install one of those and name it, as in: make PYTHON=python3.13"
    )


if __name__ == "__main__":
    print(find_python())
