"""The one exception that users are meant to see."""


class DimprobeError(ValueError):
    """A problem the user can fix. The message names the cause, the place and the remedy.

    `field` is the request field at fault, where there is one.
    """

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
