"""A real llama.cpp server from conda-forge, with a tiny model that always answers `a`."""

import struct
from contextlib import asynccontextmanager

from harness.engines.servers import server
from harness.processes import free_port
from harness.programs import PROGRAMS, install_package

# The other builds need a GPU's libraries.
PACKAGE = "llama.cpp * cpu*"
WIDTH = 32
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
# As llama.cpp numbers them: unknown, control, control, each byte, and normal.
TOKEN_TYPES = [2, 3, 3, *[6] * 256, 1]
# GGUF's numbers for the types of values, and its alignment of tensors.
UINT32, INT32, FLOAT32, STRING, ARRAY = 4, 5, 6, 8, 9
ALIGNMENT_BYTES = 32


def _packed(kind, value):
    if kind == STRING:
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack({UINT32: "<I", INT32: "<i", FLOAT32: "<f"}[kind], value)


def _setting(name, kind, value):
    if not isinstance(value, list):
        return _packed(STRING, name) + _packed(UINT32, kind) + _packed(kind, value)
    head = _packed(STRING, name) + struct.pack("<IIQ", ARRAY, kind, len(value))
    return head + b"".join(_packed(kind, each) for each in value)


def write_model(path):
    settings = [
        _setting("general.architecture", STRING, "llama"),
        _setting("llama.context_length", UINT32, 8192),
        _setting("llama.embedding_length", UINT32, WIDTH),
        _setting("llama.feed_forward_length", UINT32, WIDTH),
        _setting("llama.block_count", UINT32, 1),
        _setting("llama.attention.head_count", UINT32, 1),
        _setting("llama.attention.layer_norm_rms_epsilon", FLOAT32, 1e-5),
        _setting("tokenizer.ggml.model", STRING, "llama"),
        _setting("tokenizer.ggml.tokens", STRING, TOKENS),
        _setting("tokenizer.ggml.token_type", INT32, TOKEN_TYPES),
    ]
    ones, zeros = [1.0] * WIDTH, [0.0] * WIDTH
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {
        "token_embd": [ones] * len(TOKENS),
        "output": [ones if token == "<0x61>" else zeros for token in TOKENS],
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (ones,)),
        **{f"blk.0.{name}": [zeros] * WIDTH for name in matrices},
    }
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)) + b"".join(settings)
    data = b""
    for name, rows in tensors.items():
        head += _packed(STRING, f"{name}.weight")
        head += struct.pack("<IQQIQ", 2, WIDTH, len(rows), 0, len(data))
        data += b"".join(struct.pack(f"<{WIDTH}f", *row) for row in rows)
    path.write_bytes(head + bytes(-len(head) % ALIGNMENT_BYTES) + data)


@asynccontextmanager
async def running_llama_cpp(folder):
    """Yields its URL."""
    program = PROGRAMS / "llama.cpp" / "bin" / "llama-server"
    if not program.exists():
        install_package(PACKAGE, PROGRAMS / "llama.cpp")
    write_model(folder / "tiny.gguf")
    port = free_port()
    command = [program, "--model", folder / "tiny.gguf", "--alias", "tiny", "--threads", "1"]
    with server("llama-cpp", [*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        await process.answers(f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"
