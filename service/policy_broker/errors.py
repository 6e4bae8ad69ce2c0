"""Why a call is refused. The transport turns each into a gRPC status, in one place."""


class RefusalError(Exception):
    """The message goes to the caller."""


class MalformedRequestError(RefusalError):
    pass


class UnsupportedVersionError(RefusalError):
    pass


class UnknownSessionError(RefusalError):
    """A relay must resume its player's conversation before this call can be served."""


class UnknownBehaviorError(RefusalError):
    pass
