"""The Qwen3-TTS 12 Hz codec as far as it can be known without devices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import bad_setting
from meta_backend.io.outputs.model_card import CodecCard
from meta_backend.ir.arrays import as_numpy
from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.ops.arguments import check_ids
from meta_backend.models.audio import codec_names
from meta_backend.models.audio.codec_settings import (
    CPP_ARCHITECTURE,
    SAMPLE_RATE,
    WholeSettings,
    check_sizes,
    read_codec_settings,
)
from meta_backend.models.audio.qwen_codec import CodecDecoder, CodecEncoder
from meta_backend.sharding.layout import Policy
from meta_backend.tasks.model_spec import Capabilities, ModelFiles
from meta_backend.tasks.stages import AudioSpec, Stage, sound_window

if TYPE_CHECKING:
    from meta_backend.api.mesh import Mesh
    from meta_backend.tasks.codec import Codec

# For each device. The transformer takes long windows, because its halo is wide and its rows are cheap.
SOUND_FRAMES, LATENT_FRAMES = 32, 256
_EXAMPLE_FRAMES = 2


class CodecSpec(AudioSpec):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder, self.source = checkpoint.folder, checkpoint.source
        self._original = checkpoint
        settings = read_codec_settings(checkpoint)
        found = codec_names.with_standard_names(checkpoint)
        try:
            self.decoder = CodecDecoder(found, settings.decoder)
        except ModelFileError as error:
            unknown = codec_names.unknown_names(found)
            raise (
                ModelFileError(f"{error}. These of its tensors have no known name: {unknown}") if unknown else error
            ) from None
        has_encoder = any(name.startswith("encoder.") for name in found.names())
        self.encoder = CodecEncoder(found, settings.encoder, self.decoder.books) if has_encoder else None
        self._check_halves(settings.whole)
        found.refuse_unused(codec_names.UNUSED_TENSORS)
        self.weights = {**self.decoder.weights, **(self.encoder.weights if self.encoder else {})}
        self.blank_codes = by_book(np.zeros((1, self.decoder.books), np.int32), 0, 1)
        self.input_names = (*self.blank_codes, "latent", "audio", "features")

    @classmethod
    def claims(cls, checkpoint: Checkpoint) -> bool:
        return codec_names.is_codec(checkpoint)

    @classmethod
    def detect(cls, files: ModelFiles) -> Self | None:
        return cls(files.checkpoint) if cls.claims(files.checkpoint) else None

    def card(self) -> CodecCard:
        return CodecCard(sample_rate=SAMPLE_RATE, samples_per_frame=self.decoder.hop)

    def capabilities(self) -> Capabilities:
        codes = [[0] * self.decoder.books] * _EXAMPLE_FRAMES
        return Capabilities(codes, encodes_audio=self.encoder is not None)

    def bind(self, mesh: "Mesh", policy: Policy, options: KernelOptions) -> "Codec":
        from meta_backend.tasks.codec import Codec

        return Codec(self, mesh, policy)

    def warm_up(self, model: "Codec") -> None:
        model.decode(self.capabilities().example)

    def stages(self, devices: Sequence[str]) -> dict[str, Stage]:
        """The stages of decoding."""
        latent = TensorType((sound_window(SOUND_FRAMES, devices), self.decoder.width), F32)
        codes = dict.fromkeys(self.blank_codes, TensorType((LATENT_FRAMES * len(devices),), I32))
        return {"sound": Stage(self.decoder.sound, {"latent": latent}), "latent": Stage(self.decoder.latent, codes)}

    def require_encoder(self) -> CodecEncoder:
        if self.encoder is None:
            raise ModelFileError(f"{self.source} has only the decoder; to encode, load the whole codec")
        return self.encoder

    @property
    def may_have_undivided_codebooks(self) -> bool:
        """Whether the encoder's codebooks may be raw sums, which give wrong codes.

        Some versions of qwen3-tts.cpp's converter divide only the decoder's by their usage. They write the same names
        and metadata as the others, and drop the usage, so the file does not tell.
        """
        return self._original.declared == CPP_ARCHITECTURE and not codec_names.is_from_qwentts_cpp(self._original)

    def _check_halves(self, settings: WholeSettings) -> None:
        """qwen-tts would cut a result short with a rate that does not fit the tensors."""
        hop = self.decoder.hop
        if (settings.decode_upsample_rate or hop) < hop:
            raise bad_setting(self.source, "decode_upsample_rate", f"the tensors give {hop} samples for a frame")
        if self.encoder:
            check_sizes(settings, self.source, encoder_valid_num_quantizers=self.decoder.books)
            hop = self.encoder.hop * self.encoder.stride
            if (settings.encode_downsample_rate or hop) > hop:
                raise bad_setting(self.source, "encode_downsample_rate", f"the tensors take {hop} samples for a frame")

    def checked(self, codes: ArrayLike) -> np.ndarray:
        try:
            array = as_numpy(codes, "it")
        except InputError as error:
            wanted = f"[frames, {self.decoder.books}]"
            raise InputError(f"codes must be {wanted}, with rows of one length, but {error}") from None
        if array.shape[1:] != (self.decoder.books,) or not len(array):
            raise InputError(
                f"codes has shape {array.shape}; it must be [frames, {self.decoder.books}], with some frames"
            )
        check_ids("codes", array, self.decoder.book_size)
        return array.astype(np.int32)


def by_book(codes: np.ndarray, start: int, stop: int) -> dict[str, np.ndarray]:
    return {f"book{index}": column for index, column in enumerate(codes[start:stop].T)}
