"""Files: checkpoints, tensors, tokenizers, the hub, prompts, audio and outputs."""
