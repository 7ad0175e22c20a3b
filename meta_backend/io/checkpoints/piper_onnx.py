"""Takes a Piper voice's weights out of its ONNX file, and says what any other ONNX file is."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import Settings, named, read_settings
from meta_backend.io.tensors.lazy_tensor import ArrayTensor

PHONEME_TABLE = "enc_p.emb.weight"
_TABLES = {"input": PHONEME_TABLE, "sid": "emb_g.weight"}
_INPUTS = ("input", "input_lengths", "scales", "sid")
_SLOPES = (0.1, 0.01)
# What exporters and simplifiers call the constants that they fold, such as "onnx::Mul_12" and "/dp/Constant_output_0".
_FOLDED_CONSTANT = re.compile(r"::|/|^\d+$|^(_v|val|const|ortshared)_")


class _Metadata(Settings):
    """Piper reads none of an ONNX file's metadata. These keys are sherpa-onnx's copy of the voice's config."""

    HARMLESS = ("comment", "has_espeak", "language", "model_type", "n_speakers", "sample_rate", "version", "voice")


def read_onnx(path: Path) -> tuple[Checkpoint, dict[str, int]]:
    """The weights under their names in PyTorch, and each convolution's dilation, or its stride if it is transposed."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
        _check_is_voice(model.graph, path)
        floats = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in floats}
    except ModelFileError:
        raise
    except (DecodeError, ValueError) as error:
        raise ModelFileError(f"{path} is truncated or damaged ({error}); download it again") from None
    read_settings(_Metadata, {entry.key: entry.value for entry in model.metadata_props}, path)
    weights, steps = _weights_in_use(model.graph, arrays)
    tensors = {name: ArrayTensor.copy_of(name, array) for name, array in weights.items()}
    return Checkpoint(str(path), tensors=dict(tensors)), steps


def _check_is_voice(graph: Any, path: Path) -> None:
    import onnx

    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in stored]
    if "input" not in inputs or not any(name.startswith("enc_p.") for name in stored):
        raise ModelFileError(
            f"{path} is not a Piper voice, the only ONNX model that is supported. {_tell(graph, inputs)}"
        )

    if unknown := [name for name in inputs if name not in _INPUTS]:
        raise ModelFileError(f"{path} takes the input {named(unknown)}, which no Piper voice has; it is from a fork")
    if any(tensor.external_data for tensor in graph.initializer):
        raise ModelFileError(f"{path} keeps its weights in another file; save the voice as one .onnx file")
    types = onnx.TensorProto
    narrow = (types.FLOAT16, types.BFLOAT16, types.INT8, types.UINT8)
    if found := next((tensor for tensor in graph.initializer if tensor.data_type in narrow), None):
        raise ModelFileError(
            f"{path} is a Piper voice with {types.DataType.Name(found.data_type)} weights, such as {found.name!r}; "
            "use the original voice, which is in F32"
        )
    for node in graph.node:
        slopes = [attribute.f for attribute in node.attribute if node.op_type == "LeakyRelu"]
        if slopes and not np.isclose(slopes[0], _SLOPES).any():
            raise ModelFileError(f"{path} has a LeakyRelu with the alpha {slopes[0]:g}, which no Piper voice has")


def _tell(graph: Any, inputs: list[str]) -> str:
    """What a model is, as far as the names of its inputs and outputs show."""
    outputs = [value.name for value in graph.output]
    if not inputs or not outputs:
        return "It holds no graph with inputs and outputs"
    ends = f"it takes {named(inputs)}, and gives {named(outputs)}"
    if {"style", "speed"} <= set(inputs):
        return f"It is a Kokoro or StyleTTS 2 speech model: {ends}. Give a Piper voice, such as en_US-john-medium"
    if {"waveform", "audio", "wav"} & set(outputs) or {"noise_scale", "scales"} & set(inputs):
        return f"It is a speech model of another kind: {ends}. Give a Piper voice, such as en_US-john-medium"
    if "input_ids" in inputs:
        return f"It is a text model: {ends}. A text encoder loads from its safetensors or GGUF files instead"
    if "pixel_values" in inputs:
        return f"It is an image model: {ends}"
    return f"It is a model of another kind: {ends}"


def _weights_in_use(graph: Any, arrays: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The exporter renames a weight when it folds an op into it, and stores equal weights once. This undoes both."""
    values = dict(arrays)
    weights: dict[str, np.ndarray] = {}
    steps = {}
    for node in graph.node:
        first, second, third = [*node.input, "", "", ""][:3]
        if node.op_type == "Identity" and first in values and node.output:
            values[node.output[0]] = values[first]
        elif node.op_type == "Gather" and first in values and second in _TABLES:
            # A second table on the same ids keeps its own name, and so is refused as unexpected.
            weights[first if _TABLES[second] in weights else _TABLES[second]] = values[first]
        elif node.op_type == "Exp" and first in values and values[first].shape == (2, 1):
            weights["dp.flows.0.logs"] = np.negative(values[first])
        elif node.op_type in ("Conv", "ConvTranspose") and second in values:
            name = third.removesuffix("bias") + "weight" if third else second
            weights[name] = values[second]
            steps[name] = _first(node, "dilations" if node.op_type == "Conv" else "strides")
            if third in values:
                weights[third] = values[third]
        else:
            weights |= {
                name: values[name] for name in node.input if name in values and not _FOLDED_CONSTANT.search(name)
            }
    return weights, steps


def _first(node: Any, attribute: str) -> int:
    return max(1, next((int(each.ints[0]) for each in node.attribute if each.name == attribute and each.ints), 1))
