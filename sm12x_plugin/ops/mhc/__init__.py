"""DeepSeek-V4's hyper-connections (mHC) between two sublayers, for decoding's small batches."""
