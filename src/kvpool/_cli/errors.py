"""A user's mistake gets one line; a bug keeps its traceback."""

import contextlib
from collections.abc import Iterator


class UsageError(Exception):
    """Printed without a traceback, with exit status 2."""


@contextlib.contextmanager
def blaming_input(*kinds: type[Exception]) -> Iterator[None]:
    """Within it, these errors and the system's come from what the user gave."""
    try:
        yield
    except OSError as error:
        named = error.filename is not None
        raise UsageError(f"{error.filename}: {error.strerror}" if named else error) from error
    except kinds as error:
        raise UsageError(str(error) or type(error).__name__) from error
