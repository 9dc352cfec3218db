"""What lies around attention in a decoding layer, and the way there for vLLM."""
