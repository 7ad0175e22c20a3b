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
    key = devices.strip() or "auto", memory.strip()
    if (mesh := _meshes.get(key)) is None:
        for module in list(ShardedModule.every):
            module.sleep()
        budgets = [each.strip() for each in key[1].split(",")]
        mesh = _meshes[key] = Mesh(key[0], memory=budgets if budgets[1:] else budgets[0] or None)
    return mesh


def plan_text(modules: Iterable[ShardedModule]) -> str:
    """The memory of each device, and then each module's last plan."""
    modules, lines = list(modules), []
    for mesh in dict.fromkeys(module.placing.mesh for module in modules):
        lines += [
            f"Device {each.rank} ({each.name}) holds {filesize.decimal(each.memory_bytes)}."
            for each in mesh._dispatcher.usage()
        ]
    plans = [str(plan) for module in modules if (plan := module.explain())]
    return "\n".join([*lines, "", *(plans or ["It has not run yet. Connect the sampler's latent to `after`."])])
