"""Says which extra to install, in place of a traceback from deep inside an import."""

from importlib.util import find_spec

from policy_broker_client.errors import UserError


class MissingExtraError(UserError, ImportError):
    pass


def require_extra(extra: str, *modules: str) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"Missing {' and '.join(missing)}: install Policy Broker with its `{extra}` extra, "
            f"or run `pip install {' '.join(missing)}`."
        )
