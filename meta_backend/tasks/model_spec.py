"""The interface of a kind of model. `tasks/registry.py` lists the kinds."""

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.hub.folder import Folder
from meta_backend.io.outputs.model_card import Card
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.sharding.layout import Layout, Policy
from meta_backend.sharding.program import Plan

if TYPE_CHECKING:
    from meta_backend.api.handle import ModelHandle
    from meta_backend.api.mesh import Mesh
    from meta_backend.tasks.encoder_spec import EncoderSpec


class SpecOptions(NamedTuple):
    """The arguments of `load` that change which weights are read, and how."""

    component: str | None = None
    tokenizer: Source | None = None
    layers: Sequence[int] | None = None
    quantize: str | None = None
    precision: str = "default"


@dataclass
class ModelFiles:
    """A source whose kind is not known yet. Its checkpoint is read once, when a kind first asks for it."""

    source: Source
    options: SpecOptions
    accept: Callable[[Checkpoint], object]
    """Sees the config before any weights are downloaded, and raises if no kind could use them."""
    headers_only: bool = False

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.source, self.options.component, self.accept, self.headers_only)


class Workload(NamedTuple):
    """A typical use of a model, for planning it."""

    graph: Graph
    """It has the weights and inputs of all the graphs that the use runs."""
    typical: Graph
    """The graph that takes most of the time, and so decides the layout."""
    plan: Callable[[Layout], Plan]
    """Plans `graph`."""
    tokens: int | None = None
    batch: int = 1


class Capabilities(NamedTuple):
    """What a server must know, beyond a model's card, to accept or refuse a request without the model's files."""

    example: Any
    """An input that the model takes: text, token ids, codes, or a picture's settings."""
    batched_by: "EncoderSpec | None" = None
    """The spec that tokenizes and checks requests, if they are joined in batches."""
    no_tokenizer: bool = False
    no_embeddings: str | None = None
    """Why an encoder gives no embeddings, such as a module that is not supported."""
    encodes_audio: bool = False


class ModelSpec(abc.ABC):
    """A model as far as it is known without devices. Loading, planning, fetching and serving use only this interface.

    Importing a spec does not import the mesh, so `bind` imports the class that it returns.
    """

    NOUN: ClassVar[str]
    """What messages call such a model, with its article."""
    OPTIONS: ClassVar[Collection[str]] = ()
    """Which of "tokenizer", "layers", "quantize", "kernel", "tokens" and "batch" apply to it."""

    weights: Mapping[str, Loadable]
    input_names: Collection[str]
    """The inputs of all its graphs, which a policy may name."""
    folder: Folder | None
    """Where its files are."""

    @classmethod
    def claims(cls, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint is of this kind. It may be asked when only the config has been read."""
        return False

    @classmethod
    @abc.abstractmethod
    def detect(cls, files: ModelFiles) -> Self | None:
        """The spec of the model in `files`, or None if it is of another kind."""

    @abc.abstractmethod
    def workload(
        self, devices: Sequence[str], tokens: int | None = None, batch: int | None = None, for_throughput: bool = False
    ) -> Workload:
        """The graphs of a typical use on these devices. `tokens` and `batch` are given only if `OPTIONS` has them."""

    @abc.abstractmethod
    def card(self) -> Card:
        """Describe the model to those who call it."""

    @abc.abstractmethod
    def capabilities(self) -> Capabilities:
        """Tell a server which requests the model can answer."""

    @abc.abstractmethod
    def bind(self, mesh: "Mesh", policy: Policy, options: KernelOptions) -> "ModelHandle":
        """Load the weights onto `mesh`, and return the object that users call."""

    @abc.abstractmethod
    def warm_up(self, model: Any) -> None:
        """Make a small call to a model that `bind` returned, so that its devices are running and hold its weights."""

    def fetch_extras(self, source: Source) -> None:  # noqa: B027
        """Download the files that are otherwise read only on first use. Warnings call the model `source`."""

    @functools.cached_property
    def types(self) -> Mapping[str, TensorType]:
        return {name: weight.type for name, weight in self.weights.items()}

    def layout(self, policy: Policy, grid: int | tuple[int, ...]) -> Layout:
        """The policy applied to the weights, with equal shares. Raises PolicyError if it does not fit them."""
        return Layout.of(policy, self.types, self.input_names, grid)

    def check_options(self, source: Source, given: Mapping[str, object], spelling: str) -> None:
        """Refuse the options that do not apply. `spelling` formats a name as the user wrote it, such as "--{}"."""
        for name, value in given.items():
            if value is not None and name not in self.OPTIONS:
                raise InputError(
                    f"{spelling.format(name)} is for text encoders, but {source} is {self.NOUN}; leave it out"
                )
