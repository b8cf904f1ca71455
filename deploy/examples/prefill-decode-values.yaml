# The routers for vllm-prefill-decode.yaml.
engines:
  service: vllm:http
settings:
  handoff: nixl
