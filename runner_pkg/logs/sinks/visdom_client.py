"""Posts plots to a Visdom server from a thread of its own.

It speaks the server's HTTP protocol itself, because Visdom's client blocks on a paused server,
prints a traceback for each plot that it cannot send, and needs Python 3.12.
"""

import base64
import hashlib
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson

from runner_pkg.errors import ConfigError

_TIMEOUT_S = 5.0
_ROUND_S = 1.0
_CLOSE_S = 2.0


@dataclass(frozen=True)
class Address:
    """`url` holds no credentials, so it is safe to log."""

    url: str
    username: str = field(repr=False)
    password: str = field(repr=False)

    @classmethod
    def parse(cls, server: object, port: int) -> 'Address':
        text = str(server)
        try:
            # A login needs the scheme, by which it is found and masked when a config is logged.
            parts = urlsplit(text if '://' in text or '@' in text else f'http://{text}')
            host, port = parts.hostname or '', parts.port or port
            # An @ after the host means that a bare / ? or # cut the password short.
            cut_short = '@' in parts.path + parts.query + parts.fragment
            valid = parts.scheme in ('http', 'https') and host and not cut_short
        except ValueError:
            valid = False
        if not valid or not isinstance(server, str):
            # Neither the value nor urllib's error is shown: both can hold the password.
            raise ConfigError(
                "server must be a URL such as 'http://localhost', with any special character "
                'in a password percent-encoded.'
            )
        host = f'[{host}]' if ':' in host else host
        return cls(
            f'{parts.scheme}://{host}:{port}{parts.path.rstrip("/")}',
            unquote(parts.username or '') or os.environ.get('VISDOM_USERNAME', ''),
            unquote(parts.password or '') or os.environ.get('VISDOM_PASSWORD', ''),
        )


class Sender:
    """Keeps only the newest unsent version of each window, so a dead server costs no memory."""

    def __init__(self, address: Address, on_failure: Callable[[str], None]) -> None:
        self._address = address
        self._on_failure = on_failure
        self._unsent: dict[str, dict[str, Any]] = {}
        self._has_failed = False
        self._closing = threading.Event()
        local = urlsplit(address.url).hostname in ('localhost', '127.0.0.1', '::1')
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({} if local else None)
        )
        # A daemon, unlike an executor's thread, so that a paused server cannot hold up the exit.
        self._thread = threading.Thread(target=self._work, name='visdom', daemon=True)
        self._thread.start()

    def show(self, window: dict[str, Any]) -> None:
        self._unsent[window['win']] = window

    def close(self) -> None:
        """Give the last points a moment to leave."""
        self._closing.set()
        self._thread.join(_CLOSE_S)
        if self._thread.is_alive():
            self._fail('it does not answer')

    def _work(self) -> None:
        while not self._closing.wait(_ROUND_S):
            self._send_unsent()
        self._send_unsent()

    def _send_unsent(self) -> None:
        for name in list(self._unsent):
            window = self._unsent.pop(name)
            try:
                self._send(window)
            except Exception as error:
                self._unsent.setdefault(name, window)
                self._fail(str(error) or type(error).__name__)
                return

    def _fail(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._on_failure(reason)

    def _send(self, window: dict[str, Any]) -> None:
        try:
            self._post('/events', window)
        except urllib.error.HTTPError as error:
            if error.code not in (400, 401) or not self._address.username:
                raise
            digest = hashlib.sha256(self._address.password.encode()).hexdigest()
            self._post('/', {'username': self._address.username, 'password': digest})
            self._post('/events', window)

    def _post(self, path: str, body: dict[str, Any]) -> None:
        address = self._address
        request = urllib.request.Request(
            address.url + path, orjson.dumps(body), {'Content-Type': 'application/json'}
        )
        if address.username:  # for a proxy in front of the server
            token = base64.b64encode(f'{address.username}:{address.password}'.encode()).decode()
            request.add_unredirected_header('Authorization', f'Basic {token}')
        with self._opener.open(request, timeout=_TIMEOUT_S) as response:
            response.read()
