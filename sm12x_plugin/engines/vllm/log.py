from sm12x_plugin.engines.log import once_a_process

# vLLM configures only the loggers under its own name.
log_once = once_a_process("vllm.sm12x_plugin")
