"""A file of prompts: JSONL, or text with one on each line."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A byte that is not UTF-8 is read as a surrogate. Text in UTF-16 is full of zeros.
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) and value else [None]
    keys = ("role", "content")
    return all(isinstance(t, dict) and all(isinstance(t.get(k), str) for k in keys) for t in turns)


def _between(kinds: tuple[type, ...], low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds and low <= value <= high


# What a line may hold. The last five are options of the command too.
KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "prompt": (lambda value: isinstance(value, str), "a string"),
    "messages": (_is_conversation, "a list of objects, each with a role and a content"),
    "id": (lambda value: True, ""),
    "metadata": (lambda value: True, ""),
    "max_tokens": (_between((int,), 1, math.inf), "a whole number from 1"),
    "temperature": (_between((int, float), 0, 1e38), "a number from 0"),
    "top_k": (_between((int,), 1, 2**31 - 1), "a whole number from 1"),
    "top_p": (_between((int, float), 0, 1), "a number from 0 to 1"),
    "seed": (_between((int,), 0, math.inf), "a whole number from 0"),
}
COUNTS = ("max_tokens", "top_k", "seed")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers from 1."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from ((n, line.rstrip("\n")) for n, line in enumerate(file, 1) if line.strip())


def parse(line: str, path: Path) -> dict[str, Any]:
    """Read a line's keys, unchecked. Raises ValueError."""
    if NOT_TEXT.search(line):
        raise ValueError("it is not UTF-8 text; save the file in that encoding")
    if path.suffix.lower() not in JSON_SUFFIXES:
        return {"prompt": line}
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"it is not JSON ({cause}); each line must be one object") from None
    if not isinstance(entry, dict | str):
        raise ValueError("it must be an object with a prompt, or a string")
    if isinstance(entry, str):
        return {"prompt": entry}
    # A table writes its empty cells as null, and the whole numbers of such a column as 4.0.
    whole = [key for key in COUNTS if isinstance(entry.get(key), float) and entry[key] % 1 == 0]
    entry |= {key: int(entry[key]) for key in whole}
    return {key: value for key, value in entry.items() if value is not None}


def check(entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        if key not in KEYS:
            raise ValueError(f"it has the key {key!r}; the known ones are {', '.join(KEYS)}")
        if not KEYS[key][0](value):
            raise ValueError(f"{key} is {value!r:.60}; it must be {KEYS[key][1]}")
    if ("prompt" in entry) == ("messages" in entry):
        raise ValueError("it must have either a prompt or messages")
    if re.search("[\ud800-\udfff]", json.dumps(entry, ensure_ascii=False)):
        raise ValueError("it has half of a surrogate pair, which is no character")
