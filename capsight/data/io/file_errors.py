"""Why a file could not be read, by what can be done about it."""

from capsight.errors import FileError, TransientError


class UnreadableFileError(FileError):
    remedy = "Check the path, or fetch the file again."


class MissingFileError(UnreadableFileError):
    pass


class RefusedFileError(UnreadableFileError):
    remedy = "Check the URL, and the credentials in fsspec's configuration or in ~/.netrc."


class UnreachableFileError(UnreadableFileError, TransientError):
    remedy = "Nothing is lost: run this again later."


class CutOffError(UnreachableFileError):
    """The connection broke after the server had begun to answer."""
