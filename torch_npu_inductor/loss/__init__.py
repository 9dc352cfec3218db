"""The output head of a language model and its loss, with no float32 copy of the logits."""
