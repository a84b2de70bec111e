"""Addresses: ours as another machine sees it, and those behind a server's name."""

import asyncio
import os
import socket
from urllib.parse import urlsplit

import psutil


def address_towards(url: str) -> str:
    """This machine's address on the route to the URL's host. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname or "127.0.0.1", 9))
        return str(probe.getsockname()[0])


def as_published(url: str) -> str:
    """Our own URL as the user opens it. A container's port has another address on its host."""
    address = os.environ.get("ROLLSTREAM_PUBLISHED_ADDRESS")
    return urlsplit(url)._replace(netloc=address).geturl() if address else url


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), None)


async def addresses(url: str) -> set[str]:
    """A URL for each address of the host. With TLS the name stays, as the certificate needs it."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        return {url}
    found = await asyncio.get_running_loop().getaddrinfo(
        parts.hostname, parts.port or 80, family=socket.AF_INET, type=socket.SOCK_STREAM
    )
    places = {f"{each[4][0]!s}:{each[4][1]!s}" for each in found}
    return {parts._replace(netloc=place).geturl() for place in places}
