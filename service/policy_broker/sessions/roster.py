"""Who is connected. A connection is a player, unless a relay names the player with a secret."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable
from time import monotonic
from typing import Any

from policy_broker.protocol.handshake import Handshake
from policy_broker.sessions.context import Context
from policy_broker.sessions.player import Player
from policy_broker.telemetry.events import RECENT_DEPARTURES
from policy_broker_client import logs
from policy_broker_client.wire.limits import enforce

# Unity has no heartbeat, so silence alone proves nothing. After this long, see whether the connection is still open.
SUSPECT_SECONDS = 2
# Looking delays every player, by tens of milliseconds on a full worker. So a long pause is checked ever less often.
LONGEST_TRUST_SECONDS = 60
# How long a relay has to come back on a new connection.
RELAY_RETURN_SECONDS = 60
# A machine that loses power closes nothing, and looks like a paused Editor.
UNCOUNTED_SECONDS = 600
FORGOTTEN_SECONDS = 24 * 3600
# People stop a game in which nothing moves, and only then ask why.
DEPARTED_SECONDS = 3600


class Roster:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._metrics = context.analytics.metrics
        self._players: dict[Hashable, Player] = {}
        # Only the last status of each: a Player would keep its agents' memory and its models alive.
        self._departed: deque[tuple[float, dict[str, Any]]] = deque(maxlen=RECENT_DEPARTURES)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self.get = self._players.get

    def players(self) -> list[Player]:
        return list(self._players.copy().values())

    def present(self) -> list[Player]:
        earliest = monotonic() - UNCOUNTED_SECONDS
        return [player for player in self.players() if player.connected and player.last_heard > earliest]

    def departed(self) -> list[dict[str, Any]]:
        return [
            status | {"left_seconds_ago": round(seconds, 1)}
            for left, status in self._departed.copy()
            if (seconds := monotonic() - left) < DEPARTED_SECONDS
        ]

    def join(self, key: Hashable, handshake: Handshake, peer: str) -> Player:
        self.leave(key, "replaced")
        if len(self._players) >= self._context.settings.max_players:
            self._make_room()
        with self._lock:
            enforce("players on one worker", len(self._players) + 1, self._context.settings.max_players)
            player = self._players[key] = Player(self._context, next(self._numbers), handshake, peer)
        self._metrics.joins.labels(handshake.arrival).inc()
        logs.info("player_joined", player=player.number, peer=peer, arrival=handshake.arrival)
        return player

    def leave(self, key: Hashable, reason: str) -> None:
        if player := self._players.pop(key, None):
            with player.lock:
                self._departed.append((monotonic(), player.status() | {"connected": False, "reason": reason}))
                player.close()
            self._metrics.leaves.labels(reason).inc()
            logs.info("player_left", player=player.number, reason=reason)

    def close(self) -> None:
        for key in self._players.copy():
            self.leave(key, "shutdown")

    def sweep(self, open_peers: Callable[[], Collection[str]]) -> None:
        now = monotonic()
        suspects = {key: player for key, player in self._players.copy().items() if _is_suspect(player, now)}
        still_open = open_peers() if suspects else ()
        for key, player in suspects.items():
            silence = now - player.last_heard
            if silence <= SUSPECT_SECONDS or self.get(key) is not player:
                continue  # it spoke while the connections were being listed
            player.connected = player.peer in still_open
            if player.connected:
                player.seen_open = now
            relayed = key != player.peer
            if not player.connected and (not relayed or silence > RELAY_RETURN_SECONDS):
                self.leave(key, "vanished")
            elif silence > FORGOTTEN_SECONDS:
                self.leave(key, "silent")

    def tidy(self) -> None:
        for player in self.players():
            with player.lock:
                for session in player.sessions.values():
                    session.tidy()

    def _make_room(self) -> None:
        gone = [(player.last_heard, key) for key, player in self._players.copy().items() if not player.connected]
        if gone:
            self.leave(min(gone, key=lambda entry: entry[0])[1], "vanished")


def _is_suspect(player: Player, now: float) -> bool:
    silence = now - player.last_heard
    return silence > SUSPECT_SECONDS and now - player.seen_open > min(silence / 2, LONGEST_TRUST_SECONDS)
