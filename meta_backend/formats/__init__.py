"""Model, tokenizer and prompt files."""
