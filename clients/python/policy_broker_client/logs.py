"""Log lines in logfmt: one event a line, with every value quoted as needed, so that users' text stays text."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from urllib.parse import unquote

_logger = logging.getLogger("policy_broker")
_BARE = re.compile(r"[\w.:/@+-]+")


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def plain_peer(peer: str) -> str:
    """gRPC names a caller by a URI, as in `ipv6:%5B::1%5D:58208`."""
    return unquote(re.sub(r"^ipv[46]:", "", peer))


def info(event: str, /, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, /, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def exception(event: str, error: BaseException | None = None, /, **fields: object) -> None:
    """For a fault of our own: adds the traceback of `error`, or of the exception being handled."""
    _logger.error(event, exc_info=error or True, extra={"fields": fields})


def configure_logging(level: int = logging.INFO, handler: logging.Handler | None = None, **fields: object) -> None:
    """Every line gets `fields`."""
    handler = handler or logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Logfmt(fields))
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(level)


class _Logfmt(logging.Formatter):
    def __init__(self, fields: dict[str, object]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **self._fields,
            **getattr(record, "fields", {}),
        }
        if "peer" in fields:
            fields["peer"] = plain_peer(str(fields["peer"]))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())


def _quoted(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())
