"""Why a file could not be read, by what can be done about it."""

from capsight.errors import CapsightError, TransientError


class UnreadableFileError(CapsightError):
    remedy = "Check the path, or fetch the file again."

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. {self.remedy}"


class MissingFileError(UnreadableFileError):
    pass


class RefusedFileError(UnreadableFileError):
    remedy = "Check the URL, and the credentials in fsspec's configuration or in ~/.netrc."


class UnreachableFileError(UnreadableFileError, TransientError):
    remedy = "Nothing is lost: run this again later."


class CutOffError(UnreachableFileError):
    """The connection broke after the server had begun to answer."""
