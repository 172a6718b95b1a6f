"""The errors that nybble raises on purpose. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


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


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Says which file a `FormatError` from within is about."""
    try:
        yield
    except FormatError as error:
        raise type(error)(f"{source}: {error}") from None
