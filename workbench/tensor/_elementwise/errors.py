"""Saying in a few lines why a formula does not compile."""

import linecache
import re
from collections.abc import Sequence
from types import CodeType

from workbench.launch import CompileError


def explained(name: str, error: Exception, codes: Sequence[CodeType], partials: int) -> CompileError:
    """`codes` are the user's functions, the formula first. `partials` is how many values the derivative owes."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).replace("quick_", "")
    if re.search("failed to unpack|wrong tuple length", text):
        return CompileError(f"{name}: the derivative must return {partials} values, one for each array parameter")
    if "<unknown function>(" in text and "Tuple" in text:
        return CompileError(f"{name}: the formula must return one number, and so must the derivative of one array")
    if isinstance(error, CompileError):
        if "AttributeError" not in text:
            return error
        text = text[text.index("AttributeError") :]
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in ")]
    cause = lines[:2] if lines[0].endswith(":") else lines[:1]
    return CompileError("\n".join([f"{name} does not compile.", *cause, *_users_line(text, codes)]))


def _users_line(text: str, codes: Sequence[CodeType]) -> list[str]:
    """The first place in the message that lies in the user's functions, or else the line with a missing name."""
    places = [(code.co_filename, line) for code in codes for _, _, line in code.co_lines() if line]
    named = [(file, int(line)) for file, line in re.findall(r" at (\S+) \((\d+)\)", text)]
    missing = re.search(r"(?:attribute|name) '(\w+)'", text)
    found = [each for each in named if each in places]
    found += [each for each in places if missing and re.search(rf"\b{missing[1]}\b", linecache.getline(*each))]
    return [f"{file}, line {line}: {linecache.getline(file, line).strip()}" for file, line in found[:1]]
