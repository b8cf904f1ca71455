"""Where requests come in: HTTP, gRPC and the admin API."""
