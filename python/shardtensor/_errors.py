"""The exceptions that carry the library's messages."""


class Error(RuntimeError):
    """A call has failed, on this rank or on another."""


class InvalidError(Error, ValueError):
    """The arguments or the data are unfit for the call."""


class FileError(Error, OSError):
    """A file could not be read."""
