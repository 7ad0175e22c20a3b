"""The exception types."""


class MetaBackendError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(MetaBackendError, ValueError):
    """An argument, shape or value cannot be used."""


class PolicyError(MetaBackendError, ValueError):
    """A split policy is malformed or does not fit the model."""


class ModelFileError(MetaBackendError, ValueError):
    """A model is missing, damaged or of an unsupported kind."""


class DeviceError(MetaBackendError, RuntimeError):
    """A device is unavailable, died, stalled or ran out of memory, or its mesh is closed or another process's."""
