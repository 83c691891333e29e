"""The models behind the loopback server: stock transformers, PEFT and torch's AdamW."""

import copy
import json

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from tunewright.adapters.adapter import new_adapter

ALPHA = 32


class Model:
    """A base model, perhaps with an adapter and its optimiser."""

    def __init__(self, name, lora=None):
        self.name, self.lora = name, lora
        self.network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        if lora:
            shapes = {
                path: (module.in_features, module.out_features)
                for path, module in self.network.named_modules()
                if isinstance(module, torch.nn.Linear)
                and (lora.train_unembed if path == "lm_head" else lora.train_mlp or "attn" in path)
            }
            config = LoraConfig(r=lora.rank, lora_alpha=ALPHA, target_modules=list(shapes))
            self.network = get_peft_model(self.network, config)
            # The first weights of the local backends, so that the two can be compared step by step.
            first = new_adapter(shapes, lora.rank, ALPHA, lora.seed).weights
            set_peft_model_state_dict(self.network, {k: torch.tensor(v) for k, v in first.items()})
            self.reset_optimizer()

    def reset_optimizer(self):
        self.optimizer = torch.optim.AdamW([p for p in self.network.parameters() if p.requires_grad])

    def copy(self):
        return copy.deepcopy(self)

    def logprobs(self, inputs, targets):
        logits = self.network(torch.tensor([inputs])).logits[0]
        return logits.log_softmax(-1).gather(1, torch.tensor(targets)[:, None])[:, 0]

    def cross_entropy(self, inputs, targets, weights, backward):
        """Tinker's loss is a weighted sum, and gradients add up until the next update."""
        if not len(inputs) == len(targets) == len(weights):
            raise ValueError("the input, the targets and the weights differ in length")
        with torch.set_grad_enabled(backward):
            logprobs = self.logprobs(inputs, targets)
            loss = -(logprobs * torch.tensor(weights)).sum()
        if backward:
            loss.backward()
        return logprobs.detach().numpy(), loss.item()

    def update(self, adam):
        [group] = self.optimizer.param_groups
        group.update(lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps)
        group.update(weight_decay=adam.weight_decay)
        norm = torch.nn.utils.clip_grad_norm_(group["params"], adam.grad_clip_norm or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    @torch.no_grad()
    def sample(self, prompt, params):
        """Tokens, with the stop token, and their log-probabilities before temperature."""
        random, tokens, logprobs = np.random.default_rng(params.seed), [], []
        fed, cache = prompt, None
        while len(tokens) < params.max_tokens and not (tokens and tokens[-1] in (params.stop or ())):
            output = self.network(torch.tensor([fed]), cache=cache, use_cache=True)
            logits, cache = output.logits[0, -1], output.past_key_values
            token = int(logits.argmax())
            if params.temperature:
                cumulative = (logits / params.temperature).softmax(-1).cumsum(-1)
                token = int(torch.searchsorted(cumulative, random.random() * cumulative[-1], right=True))
            tokens.append(token)
            logprobs.append(logits.log_softmax(-1)[token].item())
            fed = [token]
        return tokens, logprobs

    def export(self):
        """The files as Tinker's own tools read them. The config names neither the base nor its layers."""
        config = {
            "peft_type": "LORA",
            "r": self.lora.rank,
            "lora_alpha": ALPHA,
            "target_modules": "all-linear",
        }
        weights = get_peft_model_state_dict(self.network, save_embedding_layers=False)
        return {
            "adapter_config.json": json.dumps(config | {"base_model_name_or_path": None}).encode(),
            "adapter_model.safetensors": save(
                {key.replace("lm_head", "model.unembed_tokens"): value for key, value in weights.items()}
            ),
        }
