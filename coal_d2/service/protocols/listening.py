"""Listening sockets, with errors that name the key to change."""

import errno
import socket

from coal_d2.utils.errors import CoalError


def open_listening_socket(section: str, host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. `section` is the plant file's section that sets `host` and `port`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port: {host}:{port} is already in use; choose another port"
        elif error.errno == errno.EACCES:
            message = f"port: this user may not listen on port {port}; choose one from 1024 up"
        else:
            reason = (error.strerror or "").partition(" (")[0]  # the parenthesis repeats the address
            message = f"host: cannot listen on {host} ({reason}); set an address of this machine"
        raise CoalError(f"{section}.{message}") from None
