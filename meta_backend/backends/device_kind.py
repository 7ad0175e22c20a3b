"""What the rest of the package may ask about a kind of device, without opening one."""

import abc
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meta_backend.compat.ggml import Pointer
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.program import CommGroup, Program

if TYPE_CHECKING:
    from meta_backend.backends.backend import Backend


@dataclass(frozen=True)
class Gpu:
    """An accelerator that this process can use."""

    name: str
    description: str
    handle: Pointer


@dataclass(frozen=True)
class GroupTransport:
    """A library through which a group of devices of one kind can bypass host memory."""

    name: str
    switch: str
    """The environment variable that turns it off, if it is 0."""
    advice: str
    """What to try if it fails or hangs."""


@dataclass(frozen=True, kw_only=True)
class DeviceKind(abc.ABC):
    """Describes one kind of device, such as CPUs or CUDA's GPUs. `backends/kinds.py` lists them all.

    A description is picklable, and importing it loads neither native code nor Ray. So a subclass imports its backend
    inside `open`.
    """

    name: str
    """As in a device list, where "cuda:1" is a device of the kind "cuda"."""
    is_accelerator: bool
    """Whether its devices are numbered and have memory of their own. Other devices use their host's memory, and share
    out its cores."""
    assumed_speed: Speed
    """The speed of one device, for a plan that measures nothing."""
    ray_resource: str = "CPU"
    """What a device reserves of a Ray node. "GPU" suits only the kind that Ray detects and assigns."""
    visibility_variable: str | None = None
    """The environment variable that says which of these devices a process sees."""
    headroom_bytes: int = 0
    """The memory to leave free on a device when weights are loaded."""
    window_factor: int = 1
    """How many times longer than a CPU's an audio window must be to keep a device busy."""
    group_transport: GroupTransport | None = None
    packing_bytes: int = 0
    """The buffer that a device needs once it uses the `group_transport`."""
    can_stream: bool = False
    """Whether matrices that do not fit can stay in host memory, and be copied in while earlier ones are in use."""
    is_batch_invariant: bool = False
    """Whether its convolutions and attention give a whole tile of rows the same bits, whatever else they compute."""

    @abc.abstractmethod
    def open(self, device: str, host: "Backend") -> "Backend":
        """The backend of the device with that name. `host` is the CPU's, which runs the ops that a device lacks."""

    @abc.abstractmethod
    def probe_scale(self, threads: int) -> int:
        """How many times to enlarge the kernel probe's large weight, so that all of a device has work."""

    def probe_key(self, device: str) -> dict[str, str]:
        """What the kernel probe's results depend on, beyond the host's processor and the package's version."""
        return {}

    def scratch_bytes(self, matrices: Collection[TensorType], streamed: Collection[TensorType] = ()) -> int:
        """The buffers that a device needs to multiply by its `matrices`, of which some may be `streamed`."""
        return 0

    def activation_bytes(self, program: Program, own_groups: Collection[CommGroup] = ()) -> int | None:
        """The memory that a call of `program` needs beside the weights and buffers, or None if that is the plan's peak.

        `own_groups` are the program's groups that have only devices of this kind.
        """
        return None

    def device_name(self, ordinal: int) -> str:
        return f"{self.name}:{ordinal}" if self.is_accelerator else self.name

    def usable_gpus(self) -> list[Gpu]:
        """The accelerators of this kind that this process can use."""
        return []

    def has_hardware(self) -> bool:
        """Whether a card of this kind is known to be present, usable or not."""
        return bool(self.usable_gpus())

    def why_unusable(self) -> str:
        """What to do when there is no usable accelerator of this kind."""
        return f"no {self.name} GPU is visible; check its driver, and any VISIBLE_DEVICES variable"

    def require_gpu(self, device: str) -> Gpu:
        """The accelerator with that name. Raises DeviceError, with the fix, if this process cannot use it."""
        gpus, ordinal = self.usable_gpus(), ordinal_of(device)
        if not gpus:
            raise DeviceError(f"{device} was asked for, but {self.why_unusable().replace(', but', ' and')}")
        if ordinal >= len(gpus):
            raise DeviceError(f"{device} needs {ordinal + 1} visible GPUs, but there are {len(gpus)}")
        return gpus[ordinal]

    def in_process_refusal(self, device: str) -> str | None:
        """Why this device cannot run in the process of a user's program, if it cannot."""
        return None

    def set_up_transport(self, rank: int, shares_a_card: bool, address: str | None) -> None:  # noqa: B027
        """Prepare this process for the `group_transport`. `address` is its host's, if the mesh has other hosts."""

    def leaves_to_host(self, device: str, weight: TensorType, role: Role) -> bool:
        """Whether the device is known to lack the op that uses such a weight, which then runs on the CPU."""
        return False


def ordinal_of(device: str) -> int:
    """The number in an accelerator's name, such as the 1 of "cuda:1"."""
    return int(device.partition(":")[2])
