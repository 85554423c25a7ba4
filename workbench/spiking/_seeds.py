"""Giving each source of randomness a stream of its own."""

import hashlib

from workbench import _checks as checks


class NotGiven(int):
    """A default that can be told from the same value given by the caller."""

    def __new__(cls, value: int) -> "NotGiven":
        made = super().__new__(cls, value)
        vars(made)["text"] = repr(value)
        return made

    def __repr__(self) -> str:
        return str(vars(self)["text"])


NO_SEED = NotGiven(0)


def checked(seed: int | None) -> int | None:
    """None stands for no seed."""
    return None if seed is None or isinstance(seed, NotGiven) else checks.integer("seed", seed, 0, checks.UINT64_MAX)


def key(own_seed: int | None, kind: str, network_seed: int | None, *place: str | int) -> int:
    """From the source's own seed if it has one, and otherwise from the network's and its place in the network.

    A place is made of names, so adding to a network leaves the numbers of its other parts as they were.
    """
    origin = (kind, network_seed or 0, *place) if checked(own_seed) is None else (kind, checked(own_seed))
    return int.from_bytes(hashlib.blake2b(ascii(origin).encode(), digest_size=8).digest(), "little")
