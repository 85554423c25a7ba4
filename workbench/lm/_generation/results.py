"""From one sequence's tokens to the pieces of its result, and where that result ends."""

from collections.abc import Collection, Sequence

from workbench.lm.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"


class TextStream:
    """Decodes token by token, holding back the first part of a character that spans several.

    Some tokenizers drop the space that opens a text, so new tokens are decoded after those just before them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer._decode
        # All of it, as a tail could begin inside a character, which byte fallback spreads to the bytes that follow.
        self._given = list(prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        piece = self._piece()
        if not piece or piece.endswith(_UNFINISHED):
            return ""
        self._given, self._held = self._held, []
        return piece

    def flush(self) -> str:
        piece = self._piece() if self._held else ""
        self._held = []
        return piece

    def _piece(self) -> str:
        return self._decode(self._given + self._held)[len(self._decode(self._given)) :]


class IdResult:
    """A piece is an id, or None once an end token has come."""

    def __init__(self, ends: Collection[int]) -> None:
        self._ends, self.is_finished = ends, False

    def add(self, token: int) -> int | None:
        self.is_finished |= token in self._ends
        return None if self.is_finished else token

    def finish(self) -> None:
        self.is_finished = True

    @staticmethod
    def joined(pieces: Sequence[int | None]) -> list[int]:
        return [piece for piece in pieces if piece is not None]


class TextResult:
    """A piece is text, which may be empty. Text that could become a stop string is held back until it cannot."""

    def __init__(self, stream: TextStream, ends: Collection[int], stops: Sequence[str]) -> None:
        self._stream, self._ends, self._stops = stream, ends, stops
        self._held, self.is_finished = "", False

    def add(self, token: int) -> str:
        if self.is_finished or token in self._ends:
            return self.finish()
        text = self._before_any_stop(self._held + self._stream.add(token))
        if self.is_finished:
            return text
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        starts = (i for i in range(earliest, len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        rest = "" if self.is_finished else self._before_any_stop(self._held + self._stream.flush())
        self.is_finished = True
        return rest

    @staticmethod
    def joined(pieces: Sequence[str]) -> str:
        return "".join(pieces)

    def _before_any_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.is_finished = bool(found)
        return text[: min(found, default=len(text))]
