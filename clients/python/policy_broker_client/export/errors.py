from collections.abc import Iterator
from contextlib import contextmanager

from policy_broker_client.errors import UserError


class ExportError(UserError):
    """The policy cannot be exported as asked. Nothing was written."""


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """For steps that run the user's code, which may raise anything. The cause stays chained."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0][:300]
        raise ExportError(f"{problem} ({type(cause).__name__}: {first_line}). {remedy}") from error
