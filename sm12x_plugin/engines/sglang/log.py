from sm12x_plugin.engines.log import once_a_process

log_once = once_a_process("sglang.sm12x_plugin")
