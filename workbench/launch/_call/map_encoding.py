"""What the hardware asks of a tensor map's array, and the map's 128 bytes."""

import ctypes

from workbench import _driver
from workbench._runtime.arrays import ArrayInfo
from workbench.launch._call.signature import Parameter

MAP_BYTES = 128
MAP_ALIGNMENT = 64
ARRAY_ALIGNMENT = 16
_MAX_EXTENT, _MAX_STRIDE = 2**32, 2**40
# Only reducing copies care for more than an element's size.
_TYPE_NAMES = {"int32", "int64", "float16", "bfloat16", "float32", "float64"}


def check_array(parameter: Parameter, info: ArrayInfo) -> None:
    assert parameter.tiling is not None
    box, swizzle = parameter.tiling
    itemsize, layout = info.dtype.itemsize, f"shape {info.shape} and strides {info.strides}"
    if info.dtype.kind == "c" or info.dtype.names or itemsize > 8:
        raise parameter.refuse(TypeError, "a tensor map of integers or floats", str(info.dtype))
    if len(box) != len(info.shape):
        raise parameter.refuse(ValueError, f"a box with the array's {len(info.shape)} axes", f"box {box}")
    if min(info.shape) < 1 or max(info.shape) > _MAX_EXTENT:
        raise parameter.refuse(ValueError, "a tensor map with extents from 1 to 2^32", f"shape {info.shape}")
    if info.shape[-1] > 1 and info.strides[-1] != itemsize:
        raise parameter.refuse(ValueError, "a tensor map whose last axis is contiguous", layout)
    if any(stride % ARRAY_ALIGNMENT or not 0 <= stride < _MAX_STRIDE for stride in _outer_strides(info)):
        raise parameter.refuse(ValueError, "a tensor map whose outer strides are multiples of 16 bytes", layout)
    if info.device is not None and info.pointer % ARRAY_ALIGNMENT:
        raise parameter.refuse(ValueError, "a tensor map that starts at a multiple of 16 bytes", "a misaligned view")
    row_bytes = box[-1] * itemsize
    if row_bytes % ARRAY_ALIGNMENT or 0 < swizzle < row_bytes:
        within = f", and at most the swizzle's {swizzle}" if swizzle else ""
        raise parameter.refuse(ValueError, f"a box whose rows are a multiple of 16 bytes{within}", f"{row_bytes} bytes")


def encode(parameter: Parameter, info: ArrayInfo) -> bytes:
    driver = _driver.bindings()
    assert parameter.tiling is not None
    check_array(parameter, info)  # a host array's copy on the GPU has strides of its own
    box, swizzle = parameter.tiling
    type_name = info.dtype.name if info.dtype.name in _TYPE_NAMES else f"uint{8 * info.dtype.itemsize}"
    swizzle_name = f"{swizzle}B" if swizzle else "NONE"
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name.upper()}"),
        len(box),
        info.pointer,
        [driver.cuuint64_t(extent) for extent in reversed(info.shape)],
        # The bindings pass an empty list as a null pointer, which the driver refuses even for one axis.
        [driver.cuuint64_t(stride) for stride in [*reversed(_outer_strides(info)), 0]],
        [driver.cuuint32_t(extent) for extent in reversed(box)],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_name}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        got = f"shape {info.shape}, strides {info.strides} and box {box} ({status.name})"
        raise parameter.refuse(ValueError, "a tensor map that the driver accepts", got)
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


def _outer_strides(info: ArrayInfo) -> list[int]:
    """Libraries give an axis of one element any stride at all, so it gets one that the hardware takes."""
    outer = zip(info.shape[:-1], info.strides[:-1], strict=True)
    return [stride if extent > 1 else ARRAY_ALIGNMENT for extent, stride in outer]
