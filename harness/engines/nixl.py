"""What makes vLLM hand KV over NIXL on the CPU. It listens on every interface: use a namespace."""

from harness.processes import free_port


def transfer(role):
    kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
    return {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}


def environment():
    """For one engine."""
    return {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
