"""Opens the port, which happens before anything is loaded."""

import logging
import os
import socket
from pathlib import Path

from hotshoe._types.errors import ConfigurationError
from hotshoe.server.settings import ServerSettings

BACKLOG = 2048

_logger = logging.getLogger("hotshoe")


def listen(settings: ServerSettings) -> socket.socket:
    if settings.uds:
        return _listen_on_path(settings.uds)
    host, note = default_host() if settings.host is None else (settings.host, "")
    try:
        listener = _bind(host.strip("[]"), settings.port)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigurationError(f"cannot listen on {host}:{settings.port}: {reason}; see --host and --port") from None
    _logger.info("listening at %s%s", address_of(listener, settings), note)
    return listener


def default_host() -> tuple[str, str]:
    """Return it with what the log should say about it."""
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        return "", " (every interface, because this is a Kubernetes pod; --host changes that)"
    return "127.0.0.1", " (this machine only; --host 0.0.0.0 lets others in)"


def _bind(host: str, port: int) -> socket.socket:
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _listen_on_path(path: str) -> socket.socket:
    try:
        if Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(path):  # left behind by a server that was killed
                    Path(path).unlink()
        listener = socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise ConfigurationError(f"cannot listen on {path}: {error.strerror or error}") from None
    _logger.info("listening at unix:%s", path)
    return listener


def address_of(listener: socket.socket, settings: ServerSettings) -> str:
    if settings.uds:
        return f"unix:{settings.uds}"
    host, port = listener.getsockname()[:2]
    return f"{'https' if settings.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
