"""The cluster that `meta-backend cluster` starts. Nothing here imports Ray: `runtime/ray/node.py` runs that."""
