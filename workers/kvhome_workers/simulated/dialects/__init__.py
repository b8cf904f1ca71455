"""What differs between the engines that can be simulated: one file each, with the same methods."""

from kvhome_workers.simulated.dialects.sglang import Sglang
from kvhome_workers.simulated.dialects.vllm import Vllm

Dialect = Vllm | Sglang
DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang}
