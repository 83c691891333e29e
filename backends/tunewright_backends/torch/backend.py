"""Loading a model, and choosing its path."""

from statistics import median
from typing import Any, cast

import torch

from tunewright import Backend, Context, InputError
from tunewright.adapters.models import ACCELERATED_MODEL, SMALL_MODEL, find_model
from tunewright.base.errors import require
from tunewright.compute import replies_that_fit
from tunewright_backends.torch.distributed import TorchWorld
from tunewright_backends.torch.encoder import EncoderEngine, TorchEncoder
from tunewright_backends.torch.fast import FastEngine, is_supported
from tunewright_backends.torch.hardware import (
    current_device,
    free_memory,
    memory_errors,
    peak_memory,
    pick_device,
    pick_dtype,
)
from tunewright_backends.torch.options import TorchOptions
from tunewright_backends.torch.policy import TorchPolicy

LOADING_REMEDY = "Load it in 4 bits with -o backend.load_in_4bit=true, close other programs"


class TorchBackend(Backend):
    obeys_constraints = True
    repeatable = True

    def __init__(self, options: TorchOptions, context: Context) -> None:
        self.options = options
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        if self.device.type == "cuda":
            # It plans anew for each shape, and ours change with every token. It has also given NaN gradients.
            torch.backends.cuda.enable_cudnn_sdp(False)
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

    def peak_memory(self) -> int | None:
        return peak_memory(self.device)

    def weight_size(self, model: str) -> float:
        from tunewright_backends.torch.plain import linear_shapes

        network, sizes = self.load_network(model), []
        for path, (inputs, _) in linear_shapes(network).items():
            # A layer's answers to unit vectors are columns of its matrix, however that is stored.
            layer, units = (
                network.get_submodule(path),
                torch.eye(min(32, inputs), inputs).to(self.device, self.dtype),
            )
            sizes.append(float((layer(units) - layer(0 * units)).float().square().mean().sqrt()))
        return median(sizes)

    def load(self, model: str) -> TorchPolicy:
        network, engine = self.load_network(model), cast(type, FastEngine)
        if not (self.options.fast and is_supported(network.config)):
            from tunewright_backends.torch.plain import PlainEngine  # peft takes seconds to import

            engine = PlainEngine
        options = self.options
        if self.device.type != "cpu" and "max_batch" not in options.model_fields_set:
            fitting = replies_that_fit(network.config.to_dict(), free_memory(self.device))
            options = options.model_copy(update={"max_batch": fitting})
        with memory_errors(LOADING_REMEDY), current_device(self.device):
            made = engine(network, options)
        return TorchPolicy(made, options, self._world, scales_loss=self.dtype == torch.float16)

    def load_encoder(self, model: str) -> TorchEncoder:
        from transformers import AutoTokenizer

        info, network = find_model(model), self.load_network(model)
        tokenizer = AutoTokenizer.from_pretrained(info.name, revision=info.revision)
        engine = EncoderEngine(network, tokenizer, info.window)
        return TorchEncoder(engine, self.options, self._world, scales_loss=self.dtype == torch.float16)

    def load_network(self, model: str, sharded: bool = False) -> Any:
        """The frozen transformers model. One that is to be `sharded` is not moved to the device."""
        from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig
        from transformers.utils import logging

        info = find_model(model)
        if "quantization" in info.config:
            raise InputError(
                f"'{model}' is quantised for MLX. Use --backend mlx, or its full-precision base."
            )
        model_type = info.config.get("model_type", "")
        self.dtype = pick_dtype(self.options.dtype, self.device, info.width, model_type)
        extra = {}
        if self.options.load_in_4bit:
            extra["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
            )
        kind: Any = AutoModel if info.is_encoder else AutoModelForCausalLM
        logging.disable_progress_bar()
        verbosity = logging.get_verbosity()
        if info.is_encoder:  # its files often hold heads that go unused, which transformers would list
            logging.set_verbosity_error()
        try:
            with memory_errors(LOADING_REMEDY):
                network, loaded = kind.from_pretrained(
                    info.name,
                    use_kernels=False,  # on a GPU it would download code, and fail without a network
                    revision=info.revision,
                    dtype=self.dtype,
                    device_map=None if sharded else {"": self.device},
                    output_loading_info=True,
                    **extra,
                )
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"'{model}' did not load as a causal language model: {cause}") from error
        finally:
            logging.set_verbosity(verbosity)
        if info.is_encoder:
            network.pooler = None
        if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith("pooler.")):
            raise InputError(f"The weights of '{model}' lack {missing[0]}. Download the model again.")
        return network.eval().requires_grad_(False)
