# The routers for vllm-lmcache.yaml.
engines:
  service: vllm:http
settings:
  pool: grpc
  pool-port: 50052
