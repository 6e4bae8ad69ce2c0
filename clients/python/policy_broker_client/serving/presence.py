"""Which silent players are gone. Unity has no heartbeat and gRPC reports no disconnect, so the system is asked."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import quote

import psutil

from policy_broker_client.addresses import join_address

# Silence alone proves nothing. After this long, see whether the connection is still open.
SUSPECT_SECONDS = 2
# A scan takes tens of milliseconds on a full worker, so a long pause is checked ever less often.
LONGEST_TRUST_SECONDS = 60


class ConnectionScanner:
    """Call `closed` every second or so, from one thread that is not the event loop's."""

    def __init__(self) -> None:
        # For each suspect, how long it had been silent when a scan last found its connection.
        self._seen_open: dict[str, float] = {}
        self._missed: set[str] = set()

    def closed(self, silence: Mapping[str, float]) -> set[str]:
        """Of these peers, each with the seconds since its last call, those whose connection has closed."""
        suspects = {peer: seconds for peer, seconds in silence.items() if seconds > SUSPECT_SECONDS}
        seen = {peer: seconds for peer, seconds in self._seen_open.items() if seconds <= suspects.get(peer, 0)}
        is_due = any(
            seconds - seen.get(peer, 0) > min(seconds / 2, LONGEST_TRUST_SECONDS) for peer, seconds in suspects.items()
        )
        missed = suspects.keys() - open_peers() if is_due else set()
        self._seen_open = {peer: suspects[peer] for peer in suspects.keys() - missed} if is_due else seen
        # The system's table changes while it is read, so one scan can miss a live connection.
        closed, self._missed = missed & self._missed, missed
        return closed


def open_peers() -> set[str]:
    """The far ends of this process's connections, spelt as gRPC spells a peer."""
    connections = psutil.Process().net_connections("tcp")
    return {peer_name(*each.raddr) for each in connections if each.raddr and each.status == psutil.CONN_ESTABLISHED}


def peer_name(host: str, port: int) -> str:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address) and int(address) > 1:
        # gRPC takes IPv4 on IPv6 sockets. Linux reports such a peer as ::ffff:a.b.c.d, and macOS as ::a.b.c.d.
        address = address.ipv4_mapped or ipaddress.ip_address(int(address))
    return f"ipv{address.version}:{quote(join_address(str(address), port), safe=':')}"
