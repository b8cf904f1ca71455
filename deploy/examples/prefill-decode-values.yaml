# The routers for vllm-prefill-decode.yaml.
engines:
  service: vllm:http
  generateKey: true
settings:
  handoff: nixl
