"""Reading prompts with a KV cache, in pieces and in batches, and decoding."""
