"""What a mesh remembers from one executor to the next."""

import os
import warnings

from meta_backend.backends.device_kind import GroupTransport
from meta_backend.errors import InputError


class History:
    """The transports that have failed, and what the user has been told. Neither is repeated after a restart."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._failed: set[GroupTransport] = set()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warnings.warn(message, stacklevel=1)

    def allows(self, transport: GroupTransport) -> bool:
        setting = os.environ.get(transport.switch, "")
        if setting not in ("", "0", "1"):
            raise InputError(
                f"{transport.switch} is {setting!r}; set it to 0 to turn {transport.name} off, or unset it"
            )
        return setting != "0" and transport not in self._failed

    def give_up(self, transport: GroupTransport, reason: str) -> None:
        self._failed.add(transport)
        self.warn(
            f"{transport.name} cannot be used, so collectives go through host memory, which is slower: {reason}. "
            f"{transport.switch}=0 skips the attempt"
        )
