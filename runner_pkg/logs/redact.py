"""Keeping passwords and tokens out of logs, reports and checkpoints.

A secret is known by the name of its key, by its own form, by having been seen in a config, or by
being the value of an environment variable with such a name.
"""

import os
import re
from functools import lru_cache, partial
from typing import Any

MASK = '***'
_LEAST_REMEMBERED = 6  # a shorter value would mask ordinary words and numbers
_LONG_WORD = 16
_KEY_OWNERS = (
    'api|access|secret|private|auth|account|client|app|license|licence|signing|encryption|ssh|sas'
    '|subscription|master|service|session|storage|shared|wandb|comet|neptune|clearml|mlflow|aws|s3'
    '|gcs|gcp|azure|openai|anthropic|hf|hub|kaggle|slack|github'
)
_WORDS = (
    'password|passwd|passphrase|passcode|pwd|secrets?|credentials?|creds|authorization|auth|bearer'
    '|signature|cookies?|webhook|dsn|connection_string|token'
    f'|(?:{_KEY_OWNERS})_?keys?(?:_id)?'
)
_SECRET_KEY = re.compile(rf'(?:^|_)(?:{_WORDS}|pass)(?:_(?:\d+|value|string|str|header|url))?$')
# Settings whose names end like a secret's: a tokenizer's special tokens, and passes over data.
_HARMLESS = re.compile(
    r'(?:^|_)(?:pad|eos|bos|unk|cls|class|sep|mask|start|end|image|special|per|next|dist|reg)_token$'
    r'|(?:^|_)(?:forward|backward|first|second|single|one|two|multi|low|high|band|per|by)_pass$'
)
# A bare `key`, `ak` or `sk` is a secret only among a storage back end's options.
_STORAGE_KEY = re.compile(r'(?:backend_args|storage_options|file_client_args)_(?:key|ak|sk)$')
# Each pattern, under the words of which a match has one. Words are much quicker to look for.
_IN_TEXT = {
    ('bearer', 'authorization'): (
        r'(\b(?:bearer|authorization[\'"]?\s*[:=]\s*[\'"]?(?:basic|token))\s+)[\w.~+/=-]{4,}'
    ),
    ('://',): r'(://)(?:[^/\s:@]*:(?!\d+/)(?:(?!://)\S)*|[^/\s]+)(?=@)',
    ('.com/',): r'(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+',
    ('hf_', 'gh', 'sk-', 'xox', 'akia', 'asia', 'eyj'): (
        r'()(?-i:\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{20,}|xox[abp]-[\w-]{10,}'
        r'|A[KS]IA[0-9A-Z]{16}|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)\b)'
    ),
    ('-----begin',): r'(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)',
}
_QUERY = re.compile(r'(?<=://)((?:(?!://)[^\s?\'"])*\?)([^\s\'"]+)')
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{3,80})(['"]?\s*=\s*|['"]\s*:\s*|:[ ]+)"""
    r"""(?=(?:b?(['"])(.*?)\3|([^\s&'",);]+)))"""
)
_IN_SECRET_NAMES = (
    *('pass', 'pwd', 'secret', 'cred', 'auth', 'bearer', 'sig', 'cookie', 'hook', 'dsn'),
    *('connection', 'token', 'key'),
)
_seen: set[str] = set()
_variables: dict[str, str] = {}  # the name of the environment variable that has each secret


@lru_cache(maxsize=4096)
def _is_secret_name(key: str) -> bool:
    name = re.sub(r'[\W_]+', '_', re.sub(r'(?<=[a-z0-9])(?=[A-Z])', '_', key)).lower().strip('_')
    return bool(
        _STORAGE_KEY.search(name) or _SECRET_KEY.search(name) and not _HARMLESS.search(name)
    )


def is_secret(key: object) -> bool:
    """`key` may be a dotted path. All that lies under a secret is one too."""
    parts = str(key).split('.')
    return any(_is_secret_name('.'.join(parts[:end])) for end in range(1, len(parts) + 1))


def note_environment() -> None:
    """From now on, the values of its secret variables are masked wherever they stand."""
    for name, value in os.environ.items():
        is_named_so = is_secret(name) or (name.upper().endswith('_KEY') and not _is_a_word(value))
        if is_named_so and len(value) >= _LEAST_REMEMBERED and not os.path.exists(value):
            _variables[value] = name
            if not _is_a_word(value):
                _seen.add(value)


def around_a_variable(text: str) -> tuple[str, str, str] | None:
    """What is before an environment variable's secret in it, that variable's name, and the rest."""
    for secret, name in _variables.items():
        is_there = secret == text or (secret in _seen and secret in text)
        if is_there and os.environ.get(name) == secret:
            before, _, after = text.partition(secret)
            return before, name, after
    return None


def _is_a_word(text: str) -> bool:
    """It would mask ordinary text."""
    return (text.isalpha() and text.islower() and len(text) < _LONG_WORD) or text.isdigit()


def _without_assigned(text: str) -> str:
    pieces, done = [], 0
    for found in _ASSIGNMENT.finditer(text):
        # After a plain colon stand the numbers of a log line, such as `loss_token: 0.3`.
        is_number = found[2][0] == ':' and re.fullmatch(r'[-\d.e]+|nan|inf', found[5] or '')
        if found.start() >= done and is_secret(found[1]) and not is_number:
            start, end = found.span(4 if found[3] else 5)
            if not re.fullmatch(r'(?i)bearer|basic|token|true|false|none', text[start:end]):
                pieces += [text[done:start], MASK]
                done = end
    return ''.join([*pieces, text[done:]])


def redact_text(text: str) -> str:
    if text in _variables:
        return MASK
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, MASK)
    if '://' in text:
        text = _QUERY.sub(lambda m: m[1] + re.sub(r'(?<==)[^&]+', MASK, m[2]), text)
    has = text.lower().__contains__
    for words, pattern in _IN_TEXT.items():
        if any(map(has, words)):
            text = re.sub(pattern, rf'\1{MASK}', text, flags=re.IGNORECASE)
    return _without_assigned(text) if any(map(has, _IN_SECRET_NAMES)) else text


def redact(value: Any, key: object = '') -> Any:
    """A copy of nested dicts and lists with each secret masked. From now on, `redact_text` masks
    those secrets wherever they stand."""
    if isinstance(value, dict):
        return {
            name: redact(item, f'{key}.{name}' if key else name) for name, item in value.items()
        }
    if type(value) in (list, tuple):
        is_command = all(isinstance(each, str) for each in value) and any(
            each[:1] == '-' for each in value
        )
        if is_command and not is_secret(key):
            return type(value)(redact_command(list(value)))
        return type(value)(redact(item, key) for item in value)
    if type(value) is partial:
        return partial(value.func, *redact(value.args, key), **redact(value.keywords, key))
    if isinstance(value, str | bytes | int) and not isinstance(value, bool) and is_secret(key):
        text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
        # A plain word under such a key, as in `credentials=dict(mode='default')`, is no secret.
        if len(text) >= _LEAST_REMEMBERED and not _is_a_word(text):
            _seen.add(text)
        return MASK
    return redact_text(value) if isinstance(value, str) else value


def redact_command(words: list[str]) -> list[str]:
    masked = []
    for before, word in zip(['', *words], words, strict=False):
        key, equals, _ = word.partition('=')
        if before.startswith('-') and '=' not in before and is_secret(before):
            word = MASK
        is_option = equals and '://' not in key and is_secret(key)
        masked.append(f'{key}={MASK}' if is_option else redact_text(word))
    return masked
