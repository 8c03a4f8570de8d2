"""Python runs this first in each process that a test starts: none may reach Google Cloud."""

import ipaddress
import socket


def is_cloud(host):
    """Google's APIs, or any cloud's metadata service."""
    name = (host.decode() if isinstance(host, bytes) else str(host)).lower().rstrip(".")
    try:
        return ipaddress.ip_address(name).is_link_local or name.startswith(("fd20:ce:", "fd00:ec2"))
    except ValueError:
        return name == "metadata" or name.endswith(("googleapis.com", ".internal", ".goog"))


def guarded(function, host_of):
    def call(*args, **kwargs):
        if is_cloud(host := host_of(*args, **kwargs)):
            raise PermissionError(f"A test tried to reach {host}.")
        return function(*args, **kwargs)

    return call


def _peer(_, address):
    return address[0] if isinstance(address, tuple) else None


socket.getaddrinfo = guarded(socket.getaddrinfo, lambda host, *_, **__: host)
socket.socket.connect = guarded(socket.socket.connect, _peer)
socket.socket.connect_ex = guarded(socket.socket.connect_ex, _peer)
