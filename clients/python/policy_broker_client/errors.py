class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy, and needs no traceback."""


class ExportError(UserError):
    """The policy cannot be exported as asked. Nothing was written."""
