"""The errors that Flambeau raises."""


class Error(Exception):
    """The base of the others, and a failure of the system, such as a full disk."""

    __module__ = "flambeau"


class UnsupportedError(Error):
    """The program is valid, but cannot be compiled. The message lists every obstacle."""

    __module__ = "flambeau"


class InputError(Error):
    """This call is wrong. The model still works."""

    __module__ = "flambeau"
    _is_on_data = False  # Whether an element is at fault, such as an index, and not a size.


class FormatError(Error):
    """This file is missing, damaged or of another kind."""

    __module__ = "flambeau"
