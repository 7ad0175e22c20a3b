"""What `compile_torch` costs the caller's process, and what it needs of the others."""

import json
import struct

import numpy as np
from support import run_python

LAYERS, WIDTH = 60, 4096
PROGRAM = """
import json, pathlib, sys
import psutil, torch
import meta_backend as mb

path, layers, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
exports, export = [], torch.export.export
torch.export.export = lambda *args, **options: exports.append(1) or export(*args, **options)
with torch.device("meta"):
    module = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
with mb.Mesh("2xcpu", executor=sys.argv[4]) as mesh:
    before = psutil.Process().memory_info().rss
    fast = mesh.compile_torch(module, "tensor", weights=path)
    y = fast(torch.arange(float(width))[None])
    peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    maps = [pathlib.Path(f"/proc/{pid}/maps").read_text() for pid in mesh._pids()]
    held = [usage.memory_bytes for usage in mesh._usage()]
torch_on_devices = any("libtorch" in each for each in maps)
print(json.dumps([y[0].tolist(), peak - before, held, torch_on_devices, len(exports)]))
"""


def write_shifts(path, layers, width):
    """Each layer moves its input on by one place. The file is mostly holes, so it costs the disk little."""
    size = 4 * width * width
    entries = {
        f"{layer}.weight": {"dtype": "F32", "shape": [width, width], "data_offsets": [layer * size, (layer + 1) * size]}
        for layer in range(layers)
    }
    header = json.dumps(entries).encode()
    with open(path, "wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header)
        for layer in range(layers):
            for row in range(0, width, max(width // 64, 1)):
                file.seek(start + layer * size + 4 * (row * width + (row - max(width // 64, 1)) % width))
                file.write(np.float32(1).tobytes())
        file.truncate(start + layers * size)
    return path


def run(path, layers, width, executor):
    done = run_python("-c", PROGRAM, str(path), str(layers), str(width), executor)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_4_gb_of_weights_never_enter_the_caller_and_a_second_process_needs_no_capture(tmp_path):
    path = write_shifts(tmp_path / "shifts.safetensors", LAYERS, WIDTH)
    found, growth, held, torch_on_devices, exports = run(path, LAYERS, WIDTH, "ray")
    np.testing.assert_array_equal(found[:: WIDTH // 64], np.roll(np.arange(0, WIDTH, WIDTH // 64), LAYERS))
    assert path.stat().st_size > 4e9 and min(held) > 2e9
    print(growth)
    assert growth < 300e6
    assert not torch_on_devices and exports == 1

    small = write_shifts(tmp_path / "small.safetensors", 3, 8)
    first, second = (run(small, 3, 8, "inline") for _ in range(2))
    assert first[0] == second[0] == np.roll(np.arange(8), 3).tolist()
    assert (first[-1], second[-1]) == (1, 0)
