"""Where a broker or a relay listens."""

import errno
import ipaddress
import socket
import sys

from policy_broker_client.errors import UserError

# Unity dials `localhost`, which may mean either.
_LOOPBACK = ("127.0.0.1", "::1")


def listening_hosts(host: str) -> list[str]:
    if host == "localhost":
        return [address for address in _LOOPBACK if _can_listen(address)]
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"the host {host!r} is unknown. Give an address of this machine, or localhost") from error
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the option that sets the port."""
    try:
        return _listen(host, port)
    except OSError as error:
        raise _cannot_listen(host, port, flag, error) from error


def free_port(hosts: list[str], port: int, flag: str) -> int:
    """Fails, in plainer words than gRPC's, unless the port is free on every host. Port 0 picks one."""
    for host in hosts:
        # macOS and Windows let a loopback listener start beside one on every address, such as a trainer's.
        if port and sys.platform != "linux" and is_loopback(host) and _answers(host, port):
            raise _cannot_listen(host, port, flag, OSError(errno.EADDRINUSE, "in use"))
        with listen(host, port, flag) as listener:
            port = listener.getsockname()[1]
    return port


def _cannot_listen(host: str, port: int, flag: str, error: OSError) -> UserError:
    if error.errno == errno.EADDRINUSE:
        problem = f"the port is in use. Stop the broker, relay or trainer on it, or choose another with {flag}"
    else:
        problem = f"{error.strerror}. Check --host and {flag}"
    return UserError(f"cannot listen on {join_address(host, port)}: {problem}")


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=0.1).close()
    except OSError:
        return False
    return True


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def _can_listen(host: str) -> bool:
    try:
        _listen(host, 0).close()
    except OSError:
        return False
    return True
