"""What a text encoder returns, here or on a server."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Encoding:
    """Floats are float32. A field that the model lacks, or that needs a layer which did not run, is None."""

    last_hidden_state: np.ndarray | None = None
    """[batch, tokens, width], after the final norm."""
    hidden_states: np.ndarray | None = None
    """[layers, batch, tokens, width], in the order of `layers`."""
    pooler_output: np.ndarray | None = None
    """[batch, width]: CLIP's last hidden state at the end token, or what BERT's pooler makes of the first token's."""
    text_embeds: np.ndarray | None = None
    """[batch, projection]: that, projected."""
    input_ids: np.ndarray
    """int64 [batch, tokens]"""
    attention_mask: np.ndarray
    """int64 [batch, tokens]: 0 for padding, whether or not it was masked."""
    truncated: np.ndarray
    """bool [batch]"""

    def __repr__(self) -> str:
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        described = (f"{name}={array.dtype}{list(array.shape)}" for name, array in arrays.items())
        return f"Encoding({', '.join(described)})"
