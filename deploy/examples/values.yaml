# The routers for vllm-lmcache.yaml.
engines:
  service: vllm:http
  generateKey: true
settings:
  pool: grpc
  pool-port: 50052
