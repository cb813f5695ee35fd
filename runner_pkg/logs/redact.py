"""Keeping passwords and tokens out of logs, reports and checkpoints."""

import re
from typing import Any

MASK = '***'
_WORDS = (
    r'password|passwd|secret|credentials?|authorization|signature|'
    r'(?:api|access|secret|private|auth)[_-]?key|apikey|token'
)
_SECRET_KEY = re.compile(rf'(?:^|[_.-])(?:{_WORDS})$', re.IGNORECASE)
# A tokenizer's special tokens are settings, though their names end like a secret's.
_HARMLESS = re.compile(r'(?:^|[_.])(?:pad|eos|bos|unk|cls|sep|mask|start|end)_token$')
_ASSIGNMENT = re.compile(
    rf"""((?<![A-Za-z])(?:{_WORDS})['"]?\s*(?:=|['"]\s*:)\s*['"]?)[^\s&'",)]+""", re.IGNORECASE
)
_URL_LOGIN = re.compile(r'(?<=://)[^/\s]+@')


def is_secret(key: object) -> bool:
    return bool(_SECRET_KEY.search(str(key))) and not _HARMLESS.search(str(key))


def redact_text(text: str) -> str:
    return _ASSIGNMENT.sub(rf'\1{MASK}', _URL_LOGIN.sub(f'{MASK}@', text))


def redact(value: Any, key: object = '') -> Any:
    """A copy of nested dicts and lists with each secret masked."""
    if isinstance(value, dict):
        return {name: redact(item, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact(item, key) for item in value)
    if is_secret(key) and isinstance(value, str | int) and not isinstance(value, bool):
        return MASK
    return redact_text(value) if isinstance(value, str) else value


def redact_command(words: list[str]) -> list[str]:
    masked = []
    for before, word in zip(['', *words], words, strict=False):
        key, equals, _ = word.partition('=')
        if before.startswith('-') and '=' not in before and is_secret(before):
            word = MASK
        masked.append(f'{key}={MASK}' if equals and is_secret(key) else redact_text(word))
    return masked
