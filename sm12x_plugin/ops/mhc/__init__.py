"""DeepSeek-V4's hyper-connections (mHC) between two sublayers."""
