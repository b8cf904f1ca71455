"""The engines that kvhome knows. One that is neither is spoken to as the first is."""

from kvhome.engines.sglang import SGLANG
from kvhome.engines.vllm import VLLM

DIALECTS = VLLM, SGLANG
