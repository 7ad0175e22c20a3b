"""Tells what a file is from its first bytes, whatever it is called."""

from pathlib import Path

from meta_backend.errors import ModelFileError

GGUF = "a GGUF file"
SAFETENSORS = "a safetensors file"
ONNX = "an ONNX file"
PICKLE = "a pickle file"
PICKLE_ADVICE = (
    "pickle files can run code, so convert it first, with transformers' save_pretrained or with "
    "safetensors.torch.save_file(torch.load(PATH, weights_only=True), NEW_PATH)"
)

_SIGNATURES = (
    (b"GGUF", GGUF),
    (b"PK\x03\x04", PICKLE),
    *((bytes([0x80, protocol]), PICKLE) for protocol in range(2, 6)),
    (b"version https://git-lfs", "a Git LFS pointer (run `git lfs pull`)"),
    (b"\x08", ONNX),
    (b"<", "a web page (the download failed)"),
)


def identify(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            start = file.read(32)
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from None
    if start[5:9] == b"\0\0\0{" or start[8:10] == b'{"':
        return SAFETENSORS
    unknown = "in no format that is known here" if start else "empty"
    return next((kind for signature, kind in _SIGNATURES if start.startswith(signature)), unknown)
