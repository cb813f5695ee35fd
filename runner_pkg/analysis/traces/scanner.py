"""Parse a trace's JSON a block at a time, and get past the places where it is broken.

The whole document never exists as Python objects, which would take ten times the file's size.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from runner_pkg.analysis.traces.source import NotATraceError, TraceError, read_blocks
from runner_pkg.analysis.traces.text import format_size

MAX_DEPTH = 1024  # orjson's own limit.
MAX_EVENT_BYTES = 16 << 20
# Each of these costs a hundred times what a sound event does.
MAX_UNPARSABLE_EVENTS = 10_000
CUT_SHORT = 'The file is cut short: the events after the cut were dropped.'
MERGED_START = b'{"mergedRanks":'

_EVENTS_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
# Likely places between two events. A wrong guess leaves a string or a bracket open, so it fails
# to parse and is never misread.
_LAST_GAP = re.compile(rb'.*\}(?=\s*,\s*\{)', re.DOTALL)
_KEY = r'"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp|s)"\s*:'
_NEXT_GAP = re.compile(r'\}(?=\s*,\s*\{\s*' + _KEY + ')')
_NAME_START = re.compile(r'"name"\s*:\s*"')
_NAME_END = re.compile(r'"\s*,\s*' + _KEY)
_SEPARATORS = re.compile(r'[\s,]*')
_DISTRIBUTED = re.compile(r'"distributedInfo"\s*:\s*(?=\{)')
_A_DEVICE = re.compile(rb'"deviceProperties"\s*:\s*\[\s*\{')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds"\s*:\s*"?(\d{1,19})\b')
_LENIENT = json.JSONDecoder(strict=False)


class Scanner:
    """One pass over a file. `notes` and `distributed_info` are complete after `batches` ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        self.repaired = 0
        self.dropped = 0
        self._outside = b''
        self._closed = False

    def batches(self) -> Iterator[list[Any]]:
        blocks = read_blocks(self.path, self.notes)
        pending = self._skip_header(blocks)
        retry_at_bytes = 0
        for block in blocks:
            pending += block
            if len(pending) < retry_at_bytes:
                continue
            if gap := _LAST_GAP.match(pending):
                events, unread = self._parse(pending[: gap.end()], is_last=False)
                pending = unread + pending[gap.end() :]
                yield events
            if self._closed:
                break
            if len(pending) > MAX_EVENT_BYTES:
                self._parse(pending, is_last=False)  # Deep nesting is the better reason, if true.
                limit = format_size(MAX_EVENT_BYTES)
                raise TraceError(self.path, f'has an event over the size limit of {limit}.')
            # Doubling keeps the work on one huge event linear.
            retry_at_bytes = min(2 * len(pending), MAX_EVENT_BYTES)
        else:
            events, pending = self._parse(pending, is_last=True)
            yield events
        self._outside += pending
        for block in blocks:
            if len(self._outside) < MAX_EVENT_BYTES:
                self._outside += block
        if not self._closed:
            self.notes.append(CUT_SHORT)

    def lists_a_device(self) -> bool:
        return bool(_A_DEVICE.search(self._outside))

    def is_merged(self) -> bool:
        return self._outside.startswith(MERGED_START)

    def base_ns(self) -> int:
        """Older traces have none, and count from 1970."""
        match = _BASE_TIME.search(self._outside)
        return int(match[1]) if match else 0

    def distributed_info(self) -> dict[str, Any]:
        """Read apart from its neighbours, since torch leaves paths and metadata unescaped."""
        text = self._outside.decode(errors='replace')
        match = _DISTRIBUTED.search(text)
        try:
            return dict(_LENIENT.raw_decode(text, match.end())[0]) if match else {}
        except (ValueError, RecursionError):
            return {}

    def _skip_header(self, blocks: Iterator[bytes]) -> bytes:
        head = b''
        for block in blocks:
            searched = max(len(head) - 256, 0)
            head = (head + block).lstrip()
            if head[:1] not in b'{[':
                raise NotATraceError(self.path, 'it is not JSON, plain or in gzip')
            if start := _EVENTS_START.search(head, searched):
                self._outside = head[: start.start()]
                return head[start.end() :]
            if len(head) > MAX_EVENT_BYTES:
                break
        if head:
            raise NotATraceError(self.path, 'it has no "traceEvents" list')
        raise NotATraceError(self.path, 'its gzip data is damaged' if self.notes else 'it is empty')

    def _parse(self, data: bytes, *, is_last: bool) -> tuple[list[Any], bytes]:
        """The events in `data`, and the bytes at its end that are no complete event."""
        try:
            return orjson.loads(b'[%b]' % data.lstrip(b', \t\r\n')), b''
        except orjson.JSONDecodeError as error:
            if 'depth' in error.msg or 'recursion' in error.msg:
                raise self._too_deep() from None
        try:
            return self._parse_one_by_one(data.decode(errors='replace'), is_last=is_last)
        except RecursionError:
            raise self._too_deep() from None

    def _too_deep(self) -> TraceError:
        return TraceError(self.path, f'is nested deeper than the limit of {MAX_DEPTH} levels.')

    def _parse_one_by_one(self, text: str, *, is_last: bool) -> tuple[list[Any], bytes]:
        events = []
        at = 0
        while (at := _skip_separators(text, at)) < len(text):
            if text[at] == ']':
                self._closed = True
                break
            try:
                event, end = _LENIENT.raw_decode(text, at)
                if not isinstance(event, dict):
                    raise ValueError('an event is an object')
                self.repaired += '\ufffd' in text[at:end]
            except ValueError as error:
                gap = _NEXT_GAP.search(text, at)
                if not is_last and (gap is None or _ran_out(error, text)):
                    break
                piece = text[at : gap.end() if gap else len(text)]
                event, length = _repair(piece)
                end = at + length
                if event is None and gap is None:
                    self._closed = piece.rstrip().endswith(('}', ']')) and _has_list_end(piece)
                    self.dropped += self._closed
                    break
                self.repaired += event is not None
                self.dropped += event is None
                if self.dropped > MAX_UNPARSABLE_EVENTS:
                    reason = f'is over the limit of {MAX_UNPARSABLE_EVENTS:,} unreadable events.'
                    raise TraceError(self.path, reason) from None
            if event is not None:
                events.append(event)
            at = end
        return events, text[at:].encode()


def _skip_separators(text: str, at: int) -> int:
    match = _SEPARATORS.match(text, at)
    return match.end() if match else at


def _ran_out(error: ValueError, text: str) -> bool:
    """Whether the event may be sound, and only lacks the next block."""
    return isinstance(error, json.JSONDecodeError) and (
        error.pos >= len(text) or error.msg.startswith('Unterminated')
    )


def _has_list_end(piece: str) -> bool:
    return re.search(r'\}\s*\]', piece) is not None


def _repair(piece: str) -> tuple[Any, int]:
    """The event that starts `piece` with its name escaped, or None; and the length it took up.

    torch writes quotes and backslashes in a range's name as they are.
    """
    start = _NAME_START.search(piece)
    end = start and _NAME_END.search(piece, start.end())
    if start and end and piece.startswith('{'):
        name = json.dumps(piece[start.end() : end.start()])[1:-1]
        mended = piece[: start.end()] + name + piece[end.start() :]
        try:
            event, length = _LENIENT.raw_decode(mended)
        except ValueError:
            return None, len(piece)
        return event, max(length - (len(mended) - len(piece)), 1)
    return None, len(piece)
