"""The hash in Python's integers, written from its definition and sharing only the constants with the product."""

from workbench_kernels.mining.poseidon2 import constants

P = 2**64 - 2**32 + 1
M4 = [[2, 3, 1, 1], [1, 2, 3, 1], [1, 1, 2, 3], [3, 1, 1, 2]]
EDGES = [0, 1, 2, 2**32 - 1, 2**32, 2**32 + 1, 2**48, 2**63, P - 2**32, P - 1, P, P + 1, 2**64 - 2**31, 2**64 - 1]


def external(state):
    mixed = [sum(m * x for m, x in zip(M4[i % 4], state[i - i % 4 :], strict=False)) for i in range(12)]
    return [(mixed[i] + sum(mixed[i % 4 :: 4])) % P for i in range(12)]


def internal(state):
    return [(d * x + sum(state)) % P for d, x in zip(constants.DIAGONAL.tolist(), state, strict=True)]


def permute(state):
    def full_rounds(state, table):
        for row in table.tolist():
            state = external([pow(x + c, 7, P) for x, c in zip(state, row, strict=True)])
        return state

    state = full_rounds(external(state), constants.INITIAL_CONSTANTS)
    for c in constants.PARTIAL_CONSTANTS.tolist():
        state = internal([pow(state[0] + c, 7, P), *state[1:]])
    return full_rounds(state, constants.TERMINAL_CONSTANTS)


def padded(message, rate):
    message += b"\1" + bytes(3 - len(message) % 4)
    elements = [int.from_bytes(message[i : i + 4], "little") for i in range(0, len(message), 4)] + [1]
    return elements + [0] * (-len(elements) % rate)


def absorb(elements, rate):
    state = [0] * 12
    for i in range(0, len(elements), rate):
        state = permute([x + e for x, e in zip(state, elements[i : i + rate] + [0] * 12, strict=False)])
    return state


def sponge(message, rate):
    state = absorb(padded(message, rate), rate)
    return b"".join(x.to_bytes(8, "little") for x in state[:4] + permute(state)[:4])


def hash_of(header, nonce, variant="current"):
    message = header + nonce.to_bytes(64, "big")
    return int.from_bytes(sponge(message, 8) if variant == "current" else sponge(sponge(message, 4), 4), "big")


def lane0(digest):
    return int.from_bytes(digest.to_bytes(64, "big")[:8], "little")


def winners_by_hashing(job, start, end):
    nonces = range(start, end + 1)
    return [nonce for nonce, value in zip(nonces, job.hashes(nonces, "cpu"), strict=True) if value < job.target]
