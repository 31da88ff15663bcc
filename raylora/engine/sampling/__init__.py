"""From a step's logits to its tokens, without waiting for the device."""
