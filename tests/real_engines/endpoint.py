"""Where a real engine of either kind listens, and how kvhome is told of it."""

from dataclasses import dataclass, field

from harness.processes import free_port


@dataclass(kw_only=True)
class Endpoint:
    port: int = field(default_factory=free_port)
    # "prefill" or "decode" in a fleet that splits the two.
    role: str | None = None

    @property
    def name(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.name}"

    @property
    def flag(self):
        return f"--node={self.url}" + (f",role={self.role}" if self.role else "")
