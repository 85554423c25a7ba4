"""A compiled kernel, and the form in which the disk cache keeps it."""

import json
from typing import NamedTuple


class Binary(NamedTuple):
    symbol: str
    ptx: str
    log: str
    cubin: bytes

    def to_bytes(self) -> bytes:
        return json.dumps([self.symbol, self.ptx, self.log]).encode() + b"\0" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        header, _, cubin = data.partition(b"\0")
        symbol, ptx, log = json.loads(header)
        return cls(symbol, ptx, log, cubin)
