"""Print the extra that suits this machine's NVIDIA driver, or nothing. It runs before anything is installed."""

import ctypes


def cuda_extra() -> str:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return ""
    major = version.value // 1000
    return f"cu{min(major, 13)}" if major >= 12 else ""


if __name__ == "__main__":
    print(cuda_extra())
