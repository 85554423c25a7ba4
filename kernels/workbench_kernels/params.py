"""The annotations that say what a kernel's parameters are, and what the values that its helpers take mean."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

T = TypeVar("T")


class Kind(Enum):
    VALUE = "value"
    CONST = "Const"
    IN = "In"
    OUT = "Out"
    INOUT = "InOut"
    ATOMIC = "Atomic"
    SHARED = "Shared"


class Array(Generic[T]):
    """An array as a kernel's body sees it."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...


@dataclass(frozen=True)
class Rank:
    """Marks an array parameter that accepts only arrays with this many `axes`.

    >>> from typing import Annotated
    >>> Matrix = Annotated[launch.In[np.float32], launch.Rank(2)]
    """

    axes: int


class Strided:
    """Marks an array parameter that accepts any strides, at the cost of slower indexing.

    >>> from typing import Annotated
    >>> Column = Annotated[launch.In[np.float32], launch.Strided]
    """


@dataclass(frozen=True)
class Aligned:
    """Marks a shared array that starts at a multiple of this many `bytes`, a power of two up to 1,024.

    >>> from typing import Annotated
    >>> SwizzledTile = Annotated[launch.Shared[np.uint8], launch.Aligned(1024)]
    """

    bytes: int


class TensorMap(Generic[T]):
    """The parameter for a `launch.tensor_map`, with which the TMA of sm_90 moves boxes of an array.

    The kernel's body gets the map's 64-bit address, which is what the bulk tensor copies take.
    """


In: TypeAlias = Annotated[Array[T], Kind.IN]
Out: TypeAlias = Annotated[Array[T], Kind.OUT]
InOut: TypeAlias = Annotated[Array[T], Kind.INOUT]
Atomic: TypeAlias = Annotated[Array[T], Kind.ATOMIC]
Shared: TypeAlias = Annotated[Array[T], Kind.SHARED]
Const: TypeAlias = Annotated[T, Kind.CONST]

In.__doc__ = """`In[T]` is an array of T that the kernel only reads. A store to it does not compile."""
Out.__doc__ = """`Out[T]` is an array of T that the kernel writes. No other argument may share its memory."""
InOut.__doc__ = (
    """`InOut[T]` is an array of T that the kernel reads and writes. No other argument may share its memory."""
)
Atomic.__doc__ = """`Atomic[T]` is an array of T that many threads update at once, with `cuda.atomic`."""
Shared.__doc__ = """`Shared[T]` is an uninitialised array of T in each block's shared memory. You pass its length."""
Const.__doc__ = (
    """`Const[T]` is a number, string, tuple or small array that is compiled in. Each value makes a variant."""
)

# For helpers, whose types Numba infers from each call. These tell the reader what a value means and bind nothing.
Index: TypeAlias = Any  # a position, of any integer type
Count: TypeAlias = Any  # how many, of any integer type
Float32: TypeAlias = Any
Real: TypeAlias = Any  # a float of the data's precision
Word: TypeAlias = Any  # 32 raw bits, such as two packed 16-bit floats
Word64: TypeAlias = Any
Address: TypeAlias = Any  # a 64-bit address in device memory
SharedAddress: TypeAlias = Any  # a 32-bit address in a block's shared memory
Registers: TypeAlias = Any  # a local array that only constants index, and that therefore stays in registers
Pack: TypeAlias = Any  # a tuple of the neighbouring elements that a thread loads or stores at once
