"""Changes YAML text to hold other data, and leaves the lines that need no change as they are.

The parser's events say where each value is. Old and new data are compared from the top down, and
each difference becomes the smallest edit: a key removed, a key or an item added, a value replaced.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from bayplan.common.documents import Value

_NO_FOLDING = 1 << 30
_MAYBE_NOT_TEXT = re.compile(r"[-+]?\.?[0-9][0-9a-fA-FxXoO._+-]*|y|n|yes|no|on|off", re.IGNORECASE)
"""Unquoted, kubectl may read these as numbers or booleans: 0644, 1e3, y."""


class _Unquoted(str):
    """Such a word that had no quotes, and must not gain any when it is written out again."""


class Inserted(dict[str, Any]):
    """A new document, or a new item of a list, that goes before the one that follows it."""


def _with_inserted(items: Sequence[Any]) -> list[tuple[list[Inserted], Any]]:
    """Each item that is not `Inserted`, after those that go before it."""
    found, before = [], []
    for item in items:
        if isinstance(item, Inserted):
            before.append(item)
        else:
            found.append((before, item))
            before = []
    return found


def data_of(value: Value) -> Any:
    """As `value.data()`, in a form that `patch_yaml` can write without changing its meaning."""
    if isinstance(value.content, dict):
        return {key: data_of(item) for key, item in value.content.items()}
    if isinstance(value.content, list):
        return [data_of(item) for item in value.content]
    data = value.data()
    is_word = isinstance(data, str) and not value.quoted and _MAYBE_NOT_TEXT.fullmatch(data)
    return _Unquoted(data) if is_word else data


@dataclass
class _Span:
    """Where a value is in the text. A mapping's children alternate between keys and values."""

    event: Any
    end: int
    children: list["_Span"] = field(default_factory=list)

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", True))


def patch_yaml(text: str, old: Sequence[Any], new: Sequence[Any]) -> str:
    """`old` is the data of the text's documents, empty ones aside."""
    edits: list[tuple[int, int, str]] = []
    documents = zip(_documents(text), old, _with_inserted(new), strict=True)
    for (opening, span), before, (inserted, after) in documents:
        patch = _Patch(text)
        patch.change(span, before, after)
        start = opening.start_mark.index if opening.explicit else 0
        form = "{}---\n" if not opening.explicit else "---\n{}" + "...\n" * (text[start] == "%")
        edits += [*((start, start, form.format(_block(each))) for each in inserted), *patch.edits]
    pieces: list[str] = []
    done = 0
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        pieces += text[done:start], replacement
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _documents(text: str) -> Iterator[tuple[Any, _Span]]:
    """Each with the event that opens it."""

    def span(event: Any) -> _Span:
        found = _Span(event, _end(event))
        if isinstance(event, yaml.CollectionStartEvent):
            while not isinstance(event := next(events), yaml.CollectionEndEvent):
                found.children.append(span(event))
            # The end of a block is noticed only after the comments that follow it.
            found.end = _end(event) if found.is_flow else found.children[-1].end
        elif getattr(event, "style", None) in ("|", ">"):
            # With |+, the blank lines at the end are part of the value.
            keeps = event.value.endswith("\n\n")
            found.end = found.end - 1 if keeps else len(text[: found.end].rstrip("\n"))
        return found

    events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    for event in events:
        if isinstance(event, yaml.DocumentStartEvent):
            root = span(next(events))
            if isinstance(root.event, yaml.CollectionStartEvent):
                yield event, root


def _end(event: Any) -> int:
    return int(event.end_mark.index)


class _Patch:
    """The edits of one document."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.edits: list[tuple[int, int, str]] = []
        self._changed_anchors: dict[str, Any] = {}
        """What each stood for. Its aliases must be spelled out, or they would change with it."""

    def change(self, span: _Span, old: Any, new: Any) -> None:
        event = span.event
        if isinstance(event, yaml.AliasEvent):
            if old != new or event.anchor in self._changed_anchors:
                self._replace(span, new)
            return
        edits_before = len(self.edits)
        if isinstance(event, yaml.MappingStartEvent) and isinstance(new, dict) and old:
            self._change_mapping(span, old, new)
        elif isinstance(event, yaml.SequenceStartEvent) and old and len(new) >= len(old):
            items = _with_inserted(new)
            for child, before, (inserted, after) in zip(span.children, old, items, strict=False):
                self._insert(span, child, inserted)
                self.change(child, before, after)
            if extra := [item for _, item in items[len(old) :]]:
                self._append(span, extra)
        elif old != new:
            self._replace(span, new)
        if event.anchor and old != new and len(self.edits) > edits_before:
            self._changed_anchors[event.anchor] = old

    def _change_mapping(self, span: _Span, old: dict[str, Any], new: dict[str, Any]) -> None:
        pairs = list(zip(span.children[::2], span.children[1::2], strict=True))
        written = {getattr(key.event, "value", None): value for key, value in pairs}
        gone = old.keys() - new.keys()
        if gone and (span.is_flow or "<<" in written or gone >= written.keys()):
            self._replace(span, new)
            return
        for key, value in pairs:
            name = getattr(key.event, "value", "")
            if name == "<<":
                for base in (
                    value.children if isinstance(value.event, yaml.SequenceStartEvent) else [value]
                ):
                    if base.event.anchor in self._changed_anchors:
                        self._replace(base, self._changed_anchors[base.event.anchor])
            elif name in gone:
                start = self._text.rfind("\n", 0, key.start) + 1
                self.edits.append((start, self._line_end(value.end), ""))
            elif written[name] is value and name in old:
                self.change(value, old[name], new[name])
        # A key that came by a merge is changed by overriding it.
        if extra := {
            k: v for k, v in new.items() if k not in written and (k not in old or old[k] != v)
        }:
            self._append(span, extra)

    def _append(self, span: _Span, extra: Any) -> None:
        last = span.children[-1]
        if span.is_flow:
            self.edits.append((last.end, last.end, f", {_flow(extra)[1:-1]}"))
            return
        first = span.children[0].start
        if isinstance(extra, list):
            first = self._text.rfind("-", 0, first)
        indent = " " * (first - self._text.rfind("\n", 0, first) - 1)
        lines = "".join(indent + line for line in _block(extra).splitlines(keepends=True))
        end = self._line_end(last.end)
        self.edits.append((end, end, lines))

    def _insert(self, span: _Span, child: _Span, items: Sequence[Any]) -> None:
        if span.is_flow:
            self.edits += [(child.start, child.start, f"{_flow(each)}, ") for each in items]
        elif items:
            dash = self._text.rfind("-", 0, child.start)
            indent = " " * (dash - self._text.rfind("\n", 0, dash) - 1)
            self.edits.append((dash, dash, _block(items).replace("\n", f"\n{indent}")))

    def _replace(self, span: _Span, data: Any) -> None:
        start, anchor = span.start, span.event.anchor
        prefix = f"&{anchor} " if anchor and not isinstance(span.event, yaml.AliasEvent) else ""
        # A null has no text, and a block list may be indented no further than its key.
        if start == span.end or (not span.is_flow and isinstance(data, list)):
            prefix = f" {prefix}"
        self.edits.append((start, span.end, prefix + _flow(data)))

    def _line_end(self, index: int) -> int:
        return self._text.index("\n", index) + 1


class _Dumper(yaml.SafeDumper):
    """Indents lists under their key, and writes a repeated value out each time."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, _Unquoted):
            tag = self.resolve(yaml.ScalarNode, data, (True, False))  # type: ignore[no-untyped-call]
            return yaml.ScalarNode(tag, str(data))
        if isinstance(data, str) and _MAYBE_NOT_TEXT.fullmatch(data):
            return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, data, style="'")
        if isinstance(data, str) and "\n" in data:
            return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, data, style='"')
        return super().represent_data(dict(data) if isinstance(data, Inserted) else data)


def _block(data: Any, **options: Any) -> str:
    options |= {"sort_keys": False, "width": _NO_FOLDING, "allow_unicode": True}
    return str(yaml.dump(data, None, _Dumper, **options))


def _flow(data: Any) -> str:
    """On one line. A scalar is dumped inside a list, since alone it would end the document."""
    return _block([data], default_flow_style=True).strip()[1:-1]
