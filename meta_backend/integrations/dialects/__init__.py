"""How the files of denoisers and VAEs name their tensors, and what the tensors' shapes say of a model."""
