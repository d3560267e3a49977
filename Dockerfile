# vLLM's official image with the plugin, turned on. See docs/serving.md#containers.
FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /opt/sm12x-plugin/
COPY sm12x_plugin /opt/sm12x-plugin/sm12x_plugin
# The image has every dependency, in the versions that vLLM was built with.
RUN uv pip install --python "$(command -v python3)" --no-deps --no-cache /opt/sm12x-plugin

ENV SM12X_PLUGIN=1
