"""Who may ask, how much, and how often."""

import asyncio
import ipaddress
import re
import secrets
import time
from dataclasses import dataclass
from functools import lru_cache

from pydantic import PositiveFloat, PositiveInt
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from bulwarq.arguments.settings import check_fields
from bulwarq.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one query may hold, the rows per second that all may ask for, and how long its parts may take."""

    max_body_bytes: PositiveInt = 2**20
    max_rows: PositiveInt = 1024
    rate: PositiveFloat = 10_000.0
    body_seconds: PositiveFloat = 30.0  # `Server` gives the headers as long

    def __post_init__(self) -> None:
        check_fields(self)


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_token(token: str | None) -> None:
    """Refuse a token that could be guessed, or that a header cannot carry."""
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{16,}", token)):
        raise InputError(
            "The token must be 16 or more ASCII characters, with no spaces. "
            "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
        )


def check_access(request: Request, token: str | None) -> None:
    """Admit the token's bearer or, where there is no token, this machine."""
    if token is None:
        # A web page can point its own name at loopback, or post across sites, so both names count too.
        headers = request.headers
        addresses = headers.get("host", ""), headers.get("origin", "localhost").rpartition("//")[2]
        names = [re.sub(r":\d+$", "", address).strip("[]") for address in addresses]
        if not (request.client and all(map(is_loopback, [request.client.host, *names]))):
            raise HTTPException(403, "This service has no token, so it answers only on loopback.")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), token.encode()):
        raise HTTPException(
            401, "Send the header 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"}
        )


async def read_json_body(request: Request, limits: Limits) -> bytearray:
    """Return the body, refusing it as soon as it is known to be too large."""
    # A browser sends other types across sites without asking, which would let any page spend shots.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the query as JSON, with 'Content-Type: application/json'.")
    body, too_large = bytearray(), f"A body holds at most {limits.max_body_bytes:,} bytes. Send fewer rows."
    if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
        raise HTTPException(413, too_large)
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.max_body_bytes:
                    raise HTTPException(413, too_large)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {limits.body_seconds:g} seconds.") from None
    return body


class Allowance:
    """A bucket that fills with `rate` rows per second and holds that many. A query may overdraw it."""

    def __init__(self, rate: float) -> None:
        self._rate, self._level, self._filled_at = rate, max(rate, 1.0), time.monotonic()

    def admit(self) -> None:
        """Charge for a query's first row, or refuse it."""
        now = time.monotonic()
        self._level = min(max(self._rate, 1.0), self._level + (now - self._filled_at) * self._rate)
        self._filled_at = now
        if self._level < 1:
            wait = str(int((1 - self._level) / self._rate) + 1)
            message = f"The limit is {self._rate:g} rows per second. Try again in {wait} s."
            raise HTTPException(429, message, {"Retry-After": wait})
        self.charge(1)

    def charge(self, n_rows: int) -> None:
        self._level -= n_rows
