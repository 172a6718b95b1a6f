"""The errors that nybble raises on purpose. Each message is one line that names the cause."""


class Error(Exception):
    """The base of every error of nybble's."""


class FormatError(Error):
    """A file is damaged, or is not what it was given as."""


class UnsupportedError(FormatError):
    """A file is well formed, but needs something that nybble does not implement."""


class InputError(Error, ValueError):
    """An argument or a request is invalid."""


class ResourceError(Error):
    """Memory, disk space, a device or a download is not to be had."""
