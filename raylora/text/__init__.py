"""From a row's prompt to tokens and back, with the tokenizer and template of its own adapter."""
