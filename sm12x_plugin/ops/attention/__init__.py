"""DeepSeek-V4's attention in decode, from a layer's input to that of its output projection."""
