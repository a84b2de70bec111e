"""Tells which user of this machine made a request, for listeners that have no secret.

Loopback keeps other machines out, but not this one's other users. Linux knows who owns each
socket, and tells through sock_diag(7).
"""

import os
import socket
import struct
import sys

from aiohttp import web

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
# Of `idiag_uid` in the reply, after the netlink header.
_UID_OFFSET = 16 + 64


def is_from_other_user(request: web.BaseRequest) -> bool:
    """False of root, of other machines, and where the system does not tell."""
    return _sender_of(request) not in (None, 0, os.geteuid())


def is_from_our_user(request: web.BaseRequest) -> bool:
    """True of root too. False of other machines, and where the system does not tell."""
    return _sender_of(request) in (0, os.geteuid())


def tells_users() -> bool:
    """Whether this system tells who owns a socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = listener.getsockname()
        with socket.create_connection(theirs) as ours:
            return _owner_of_socket(ours.getsockname(), theirs) == os.geteuid()


def _sender_of(request: web.BaseRequest) -> int | None:
    theirs, ours = map(request.get_extra_info, ("peername", "sockname"))
    if not (theirs and ours):
        # It has hung up, and may have been anyone.
        return -1
    return _owner_of_socket(theirs[:2], ours[:2])


def _owner_of_socket(source: tuple[str, int], target: tuple[str, int]) -> int | None:
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in source[0] else socket.AF_INET
    try:
        addresses = (socket.inet_pton(family, host) for host, _ in (source, target))
        query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
        query += struct.pack("!HH16s16sIII", source[1], target[1], *addresses, 0, _ANY, _ANY)
        header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    # Any other type is an error: no such socket is on this machine.
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    return int(struct.unpack_from("=I", reply, _UID_OFFSET)[0])
