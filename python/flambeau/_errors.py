"""The errors that Flambeau raises."""


class Error(Exception):
    """The base class. Raised directly for a failure of the system, such as a full disk."""

    __module__ = "flambeau"


class UnsupportedError(Error):
    """The program is valid, but cannot be compiled. The message lists every obstacle."""

    __module__ = "flambeau"


class InputError(Error):
    """The arguments of a call are invalid. The model still works."""

    __module__ = "flambeau"
    _is_on_data = False  # Whether an element is at fault, such as an index, and not a size.


class FormatError(Error):
    """This file is missing, damaged or of another kind."""

    __module__ = "flambeau"
