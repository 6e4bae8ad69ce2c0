"""Log lines in logfmt: one event a line, with every value quoted as needed, so that users' text stays text."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_logger = logging.getLogger("policy_broker")
_BARE = re.compile(r"[\w.:/@+-]+")


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def info(event: str, /, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def warning(event: str, /, **fields: object) -> None:
    _logger.warning(event, extra={"fields": fields})


def exception(event: str, error: BaseException | None = None, /, **fields: object) -> None:
    """For a fault of our own: adds the traceback of `error`, or of the exception being handled."""
    _logger.error(event, exc_info=error or True, extra={"fields": fields})


def configure_logging(level: int = logging.INFO, handler: logging.Handler | None = None) -> None:
    handler = handler or logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Logfmt())
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(level)


class _Logfmt(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())


def _quoted(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())
