"""Bearer tokens as users keep them: in a variable, or in a file with one on each line."""

from pathlib import Path

from policy_broker_client.errors import UserError


def read_tokens(text: str | None, file: Path | None) -> list[str]:
    """Those of the file come first. No error shows a token."""
    tokens = read_bytes(file).decode("utf-8-sig", "replace").split() if file else []
    tokens += (text or "").split()
    if (text or file) and not tokens:
        raise UserError(f"{file or 'the token setting'} holds no token. Put one on each line")
    if not all(token.isascii() and token.isprintable() for token in tokens):
        raise UserError("a token must be printable ASCII, in a file saved as UTF-8")
    return tokens


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
