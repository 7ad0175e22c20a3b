"""Nodes for ComfyUI. Only `loading`, `nodes` and `patcher` import it, and so can run only inside it."""
