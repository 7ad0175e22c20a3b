"""The meshes of a ComfyUI, and what the plan node says of them."""

import weakref
from collections.abc import Iterable

from rich import filesize

from meta_backend.api.mesh import Mesh
from meta_backend.integrations.comfyui.sharded_module import ShardedModule

# ComfyUI keeps a mesh alive in its cache of results, and through the models on it.
_meshes: weakref.WeakValueDictionary[tuple[str, str], Mesh] = weakref.WeakValueDictionary()


def mesh_for(devices: str, memory: str) -> Mesh:
    """Equal settings give the same mesh. Before another starts, the models of the older ones free their memory."""
    devices = devices.strip() or "auto"
    key = devices, memory.strip()
    if (mesh := _meshes.get(key)) is None:
        for module in list(ShardedModule.every):
            module.sleep()
        mesh = _meshes[key] = Mesh(devices, memory=_budgets(memory))
    return mesh


def _budgets(text: str) -> list[str] | str | None:
    """The text has a budget for each device, one for all of them, or none."""
    if "," in text:
        return [each.strip() for each in text.split(",")]
    return text.strip() or None


def plan_text(modules: Iterable[ShardedModule]) -> str:
    """The memory of each device, and then each module's last plan."""
    modules, lines = list(modules), []
    for mesh in dict.fromkeys(module.settings.mesh for module in modules):
        lines += [
            f"Device {each.rank} ({each.name}) holds {filesize.decimal(each.memory_bytes)}."
            for each in mesh._dispatcher.usage()
        ]
    plans = [str(plan) for module in modules if (plan := module.explain())]
    return "\n".join([*lines, "", *(plans or ["It has not run yet. Connect the sampler's latent to `after`."])])
