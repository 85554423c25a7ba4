"""The annotations that say what a kernel's parameters are and what the kernel does with them."""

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
    """`Annotated[In[np.float32], Rank(2)]` accepts only arrays with two axes."""

    axes: int


class Strided:
    """`Annotated[In[np.float32], Strided]` accepts any strides, at the cost of slower indexing."""


In: TypeAlias = Annotated[Array[T], Kind.IN]
Out: TypeAlias = Annotated[Array[T], Kind.OUT]
InOut: TypeAlias = Annotated[Array[T], Kind.INOUT]
Atomic: TypeAlias = Annotated[Array[T], Kind.ATOMIC]
Shared: TypeAlias = Annotated[Array[T], Kind.SHARED]
Const: TypeAlias = Annotated[T, Kind.CONST]
