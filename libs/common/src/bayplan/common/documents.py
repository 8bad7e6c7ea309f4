"""YAML and JSON as people save them, read within limits, with a file and line for each value."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from bayplan.common.errors import ConfigError

MAX_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_VALUES = 500_000
"""In one file, with each alias counted as all that it stands for."""
CHARACTERS_A_VALUE = 64
"""Long text counts as several values, or aliases could repeat megabytes of it."""

_WORDS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,29})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_ADVICE = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    r"(?m)^ *```": "remove the lines of backquotes",
    r"(?m)^ *(//|/\*)": "start a comment with #",
    r"""[\[,] */[^\s,\]]*\[""": "put a pattern with brackets in quotes",
    "\xa0": "replace the non-breaking space with a plain one",
}
_JSON_OPENING = re.compile(r"\s*(?=[{[])")
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Value:
    """A scalar is kept as written, so that whoever knows its meaning can read 0825 or 1e10."""

    content: "str | list[Value] | dict[str, Value]"
    file: str
    line: int
    quoted: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_null(self) -> bool:
        return isinstance(self.content, str) and self.data() is None

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place}: {message}")

    def data(self) -> Any:
        """Plain data. Only what can be read one way is a number: 0825, 1e10 and no stay text."""
        content = self.content
        if isinstance(content, list):
            return [item.data() for item in content]
        if isinstance(content, dict):
            return {key: item.data() for key, item in content.items()}
        if self.quoted:
            return content
        if _INTEGER.fullmatch(content):
            return int(content)
        return float(content) if _FLOAT.fullmatch(content) else _WORDS.get(content, content)


def load_documents(path: Path) -> list[Any]:
    """The file's documents as plain data, without the empty ones. Raises ConfigError."""
    return [value.data() for value in parse_values(read_content(path), str(path))]


def read_content(path: Path) -> bytes:
    """Of a file that is too large, enough for `parse_values` to refuse it. Raises ConfigError."""
    try:
        with path.open("rb") as file:
            # In pieces, because one read of the limit's size would reserve that much memory.
            content = bytearray()
            while len(content) <= MAX_BYTES and (piece := file.read(1 << 16)):
                content += piece
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return bytes(content)


def parse_values(
    content: bytes, file: str, *, on_repeated_key: Callable[[str], None] | None = None
) -> list[Value]:
    """`file` is the name that errors give. Raises ConfigError.

    With `on_repeated_key`, a key's last value counts, as for kubectl, and that function is told if
    the values differ. A repeat at the top is still an error, since it is usually a lost `---`.
    """
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = decode_text(content, file)
    if len(stream := json_documents(text)) > 1:
        # A document marker must begin its line. Later lines keep their numbers where one can.
        starts = [0, *(start for start, _ in stream[1:]), len(text)]
        *pieces, last = (text[start:end] for start, end in pairwise(starts))
        text = "--- ".join([*(each.rstrip(" ").removesuffix("\n") + "\n" for each in pieces), last])
    try:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return [
            value
            for value in _Composer(events, file, on_repeated_key).documents()
            if not value.is_null
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The parser may stumble only a line or two after the cause.
        near = "\n".join(text.split("\n")[max(line - 2, 0) : line + 1])
        advice = next((f"; {fix}" for sign, fix in _ADVICE.items() if re.search(sign, near)), "")
        raise ConfigError(
            f"{file}:{line + 1}: not valid YAML or JSON: {error.problem}{advice}"
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file} is not text: {str(error).splitlines()[0]}") from None


def json_documents(text: str) -> list[tuple[int, int]]:
    """Where each JSON object or array begins and ends, in text that has nothing else, as jq's."""
    decoder, found, end = json.JSONDecoder(), [], 0
    while opening := _JSON_OPENING.match(text, end):
        try:
            _, end = decoder.raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            return []
        found.append((opening.end(), end))
    return [] if text[end:].strip() else found


def decode_text(content: bytes, file: str) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line}: not valid {encoding}; save the file as UTF-8") from None
    # Joining files leaves byte order marks in the middle.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r\n?", "\n", text))
    if text.lstrip()[:1] in ("{", "["):
        # The two things that JSON allows and YAML does not.
        text = _SURROGATE_PAIR.sub(lambda m: bytes.fromhex(m[1] + m[2]).decode("utf-16-be"), text)
        text = re.sub(r"(?m)^[ \t]+", lambda m: " " * len(m[0]), text)
    return text


class _Composer:
    """Builds values from the parser's events, which lets it stop as soon as a limit is passed."""

    def __init__(
        self, events: Iterator[Any], file: str, on_repeated_key: Callable[[str], None] | None
    ) -> None:
        self._events = events
        self._on_repeated_key = on_repeated_key
        self._file = file
        self._count = 0
        self._deepest = 0
        # Each anchor's value, with how many values and levels it holds.
        self._anchors: dict[str, tuple[Value, int, int]] = {}

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._value(next(self._events), 1)

    def _value(self, event: Any, depth: int) -> Value:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} names no anchor; quote it if it is text")
            value, count, levels = self._anchors[event.anchor]
            self._spend(count, depth + levels, line)
            return value
        before, deepest, self._deepest = self._count, self._deepest, depth
        self._spend(1, depth, line)
        if isinstance(event, yaml.ScalarEvent):
            self._spend(len(event.value) // CHARACTERS_A_VALUE, depth, line)
            tagged = (event.tag or "").startswith("tag:yaml.org,2002:")
            quoted = str(event.tag).endswith(":str") if tagged else bool(event.style)
            value = Value(event.value, self._file, line, quoted)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = Value(list(self._children(depth)), self._file, line)
        else:
            value = Value(self._mapping(self._children(depth), depth), self._file, line)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _children(self, depth: int) -> Iterator[Value]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._value(event, depth + 1)

    def _mapping(self, children: Iterator[Value], depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.content, str):
                raise key.error("a key must be text; quote a value that starts with { or [")
            if key.content in own:
                first = own[key.content]
                repeat = f"{key.content!r} is already set on line {first.line}"
                if not self._on_repeated_key or depth == 1:
                    raise key.error(f"{repeat}; keep only one")
                if first.data() != value.data():
                    self._on_repeated_key(f"{key.place}: {repeat}; the later value counts")
            if key.content != "<<" or key.quoted:
                # People look for a value on the line of its key.
                own[key.content] = Value(value.content, self._file, key.line, value.quoted)
                continue
            for base in value.content if isinstance(value.content, list) else [value]:
                if not isinstance(base.content, dict):
                    raise key.error("<< merges only mappings")
                for name, item in base.content.items():
                    merged.setdefault(name, item)
        return merged | own

    def _spend(self, count: int, depth: int, line: int) -> None:
        self._count += count
        self._deepest = max(self._deepest, depth)
        if self._count > MAX_VALUES:
            raise self._error(
                line, f"more than {MAX_VALUES:,} values, counting what aliases repeat"
            )
        if depth > MAX_DEPTH:
            raise self._error(line, f"nested more than {MAX_DEPTH} levels deep")

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._file}:{line}: {message}")
