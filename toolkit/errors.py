"""Every failure is a `ToolkitError`, and also the built-in error that a user would catch."""


class ToolkitError(Exception):
    """Base of all errors that the toolkit raises."""


class BadValue(ToolkitError, ValueError):
    """A shape, a name or a number is wrong."""


class BadType(ToolkitError, TypeError):
    """An argument or a dtype is of a kind that the operation does not take."""


class BadIndex(ToolkitError, IndexError):
    """An index lies outside a tensor, or cuts through a block."""


class BadConfig(BadValue):
    """A kernel configuration is unknown, or invalid for this problem and device."""


class DeviceError(ToolkitError, RuntimeError):
    """A device is missing, or could not run a kernel."""


class BuildError(DeviceError):
    """A kernel's source does not compile."""


class BadKey(ToolkitError, KeyError):
    """A file or a model has no tensor of that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class FileError(ToolkitError, OSError):
    """A file cannot be read or written."""


class MissingFile(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class BadFile(FileError, ValueError):
    """A file is truncated, damaged or of another kind."""


class Overflow(BadValue, OverflowError):
    """A result does not fit its integer type."""


class Unsupported(ToolkitError, NotImplementedError):
    """A model uses a variant that the toolkit does not implement."""


class MissingPackage(ToolkitError, ImportError):
    """An optional dependency is not installed."""


class OutOfMemory(ToolkitError, MemoryError):
    """The system has no room for a tensor."""
