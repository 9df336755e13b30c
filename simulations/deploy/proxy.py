"""HAProxy, the only way in to the SuperLink. It forwards only the requests that nodes need."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path

from fl_robust.errors import InputError
from simulations.deploy.federation import ServerFolder, split_address
from simulations.deploy.processes import LOOPBACK, Program, find_program, listening, running

PIECE_BYTES = 4 * 2**20
"""Messages travel in pieces of this size, one to a request."""

MAX_REQUEST_BYTES = PIECE_BYTES + 2**16

ROUTES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "get-run",
    "get-fab",
    "pull-messages",
    "pull-object",
    "confirm-message-received",
    "push-messages",
    "push-object",
)

_CONFIG = """\
global
    maxconn {connections}
    nbthread 2
    ssl-default-bind-options ssl-min-ver TLSv1.2

defaults
    mode http
    timeout connect 10s
    timeout http-request 30s
    timeout client 60s
    timeout server 60s

frontend sites
    bind "$PROXY_BIND" ssl crt "$PROXY_CERTIFICATE" alpn http/1.1
    stick-table type ipv6 size 100k expire 1m store conn_cur
    tcp-request connection track-sc0 src
    tcp-request connection reject if {{ sc0_conn_cur gt {per_host} }}
    http-request deny deny_status 404 unless METH_POST {{ url -m str {routes} }}
    http-request deny deny_status 413 if {{ req.hdr(transfer-encoding) -m found }}
    http-request deny deny_status 413 if {{ req.hdr_val(content-length) gt {size} }}
    http-request del-header upgrade
    default_backend superlink

backend superlink
    server superlink {loopback}:{port} ssl verify required ca-file "$PROXY_AUTHORITY"
"""


def find_haproxy() -> str:
    return find_program("haproxy", "Install it, as with `apt install haproxy`.")


def listen_address(address: str, listen: str | None) -> tuple[str, int]:
    """Return where to listen: by default all interfaces, unless `address` is on loopback."""
    if listen:
        host, _, port = listen.rpartition(":")
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(f"Cannot listen on {listen!r}. Write IP:PORT, as in 0.0.0.0:9443.")
        return host.strip("[]") or "0.0.0.0", int(port)
    host, number = split_address(address)
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host, number
    return LOOPBACK if host == "localhost" else "::" if ":" in host else "0.0.0.0", number


def check_free(host: str, port: int) -> None:
    """Refuse a port that is in use. Two HAProxies would share it, and split the nodes."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Free the port, or give --listen."
        ) from None


@contextlib.contextmanager
def serving(folder: ServerFolder, host: str, port: int, link: int, logs: Path) -> Iterator[Program]:
    """Listen on `host` and `port`, and forward to the SuperLink on the loopback port `link`."""
    per_host = 32 + 8 * len(folder.site_keys())
    config = folder.path / "haproxy.cfg"
    config.write_text(
        _CONFIG.format(
            connections=4 * per_host,
            per_host=per_host,
            routes=" ".join(f"/v1/fleet/{route}" for route in ROUTES),
            size=MAX_REQUEST_BYTES,
            loopback=LOOPBACK,
            port=link,
        )
    )
    with running(
        "HAProxy",
        [find_haproxy(), "-db", "-f", config],
        logs / "haproxy.log",
        PROXY_BIND=f"{host}:{port}",
        PROXY_CERTIFICATE=str(folder.certificate),
        PROXY_AUTHORITY=str(folder.authority),
    ) as program:
        reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        program.wait_until(lambda: listening(reachable, port))
        yield program
