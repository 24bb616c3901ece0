"""Addresses and tokens, as users give them. Nothing here asks a name server."""

import ipaddress


def host_of(address: object) -> str:
    """The host in ``host:port``."""
    if not isinstance(address, str):
        raise TypeError(f"Expected an address such as 'localhost:30051', but found {address!r}.")
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"Expected a host and a port, such as 'localhost:30051', but found {address!r}.")
    return host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def checked_token(token: object) -> str:
    """``token`` without the white space that a file adds. The error does not show it."""
    text = token.strip() if isinstance(token, str) else ""
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("A token must be one line of ASCII text, such as `openssl rand -hex 32` prints.")
    return text
