"""Loading a model, and choosing its path."""

from typing import Any

import torch

from tunewright import ACCELERATED_MODEL, SMALL_MODEL, Backend, Context, InputError, find_model, require
from tunewright_backends.torch.distributed import TorchWorld
from tunewright_backends.torch.fast import FastEngine, is_supported
from tunewright_backends.torch.hardware import free_memory, pick_device, pick_dtype
from tunewright_backends.torch.options import TorchOptions
from tunewright_backends.torch.policy import TorchPolicy


class TorchBackend(Backend):
    obeys_constraints = True

    def __init__(self, options: TorchOptions, context: Context) -> None:
        self.options = options
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        if options.load_in_4bit:
            require("bitsandbytes", "bitsandbytes", "A 4-bit base model")
        self._world = TorchWorld(self.device, options.timeout_minutes)

    def default_model(self) -> str:
        return SMALL_MODEL if self.device.type == "cpu" else ACCELERATED_MODEL

    def describe(self) -> dict[str, Any]:
        return {
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "free_memory": free_memory(self.device),
            "quantization": "nf4" if self.options.load_in_4bit else None,
        }

    def world(self) -> TorchWorld:
        return self._world

    def load(self, model: str) -> TorchPolicy:
        network = self.load_network(model)
        if self.options.fast and is_supported(network.config):
            return TorchPolicy(FastEngine(network, self.options), self.options, self._world)
        from tunewright_backends.torch.plain import PlainEngine  # peft takes seconds to import

        return TorchPolicy(PlainEngine(network, self.options), self.options, self._world)

    def load_network(self, model: str, sharded: bool = False) -> Any:
        """The frozen transformers model. One that is to be `sharded` is not moved to the device."""
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig
        from transformers.utils import logging

        info = find_model(model)
        if "quantization" in info.config:
            raise InputError(
                f"'{model}' is quantised for MLX. Use --backend mlx, or its full-precision base."
            )
        self.dtype = pick_dtype(self.options.dtype, self.device, info.config.get("hidden_size", 1024))
        extra = {}
        if self.options.load_in_4bit:
            extra["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
            )
        logging.disable_progress_bar()
        try:
            network, loaded = AutoModelForCausalLM.from_pretrained(
                info.name,
                revision=info.revision,
                dtype=self.dtype,
                device_map=None if sharded else {"": self.device},
                output_loading_info=True,
                **extra,
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"'{model}' did not load as a causal language model: {cause}") from error
        if missing := sorted(loaded["missing_keys"]):
            raise InputError(f"The weights of '{model}' lack {missing[0]}. Download the model again.")
        return network.eval().requires_grad_(False)
