"""`make_variants.py MODEL FOLDER` writes a LoRA adapter for a model, and the model as if retrained.

It runs in the engines' environment, which has torch.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
ADAPTED = ("k_proj", "v_proj")
# Each adapted weight moves by about this share of a usual weight's size.
CHANGE = 0.1
# Retraining moves it by this share, which changes the greedy text however a processor rounds.
RETRAINING = 0.6


def write_adapter(weights, folder):
    tensors = {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if module.endswith(ADAPTED):
            outputs, inputs = weight.shape
            scale = CHANGE * weight.float().std() / RANK**0.5
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = scale * torch.randn(outputs, RANK)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ADAPTED}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_retrained(weights, model, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors", ".cache"))
    changed = {
        name: weight + RETRAINING * weight.std() * torch.randn_like(weight)
        for name, weight in weights.items()
        if name.removesuffix(".weight").endswith(ADAPTED)
    }
    save_file(weights | changed, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    torch.manual_seed(0)
    weights = load_file(model / "model.safetensors")
    write_adapter(weights, folder / "adapter")
    write_retrained(weights, model, folder / "retrained")
