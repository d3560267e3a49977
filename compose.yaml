# DeepSeek-V4-Flash-0731 on two RTX PRO 6000. See docs/serving.md#containers.
#
#   docker compose run --rm prepare    # optional: needs the cards, but not the weights
#   docker compose up

x-container: &container
  build: .
  image: vllm-sm12x
  # The ranks talk through shared memory.
  shm_size: 16gb
  environment:
    SM12X_REQUIRE: "1"
    # The plugin's results, and the engine's builds, are under /root/.cache by default.
    TRITON_CACHE_DIR: /root/.cache/triton
    TILELANG_CACHE_DIR: /root/.cache/tilelang
    HF_TOKEN:
  volumes:
    - caches:/root/.cache
    - ${HF_HOME:-~/.cache/huggingface}:/root/.cache/huggingface
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 2, capabilities: [gpu]}
  command:
    - deepseek-ai/DeepSeek-V4-Flash-0731
    - --tensor-parallel-size=2
    - '--speculative-config={"method":"dspark","num_speculative_tokens":5}'
    - --tool-call-parser=deepseek_v4
    - --enable-auto-tool-choice
    - --reasoning-parser=deepseek_v4

services:
  server:
    <<: *container
    entrypoint: [vllm, serve]
    ports:
      - 127.0.0.1:8000:8000
  prepare:
    <<: *container
    entrypoint: [sm12x, prepare, --, vllm, serve]
    profiles: [prepare]

volumes:
  caches:
