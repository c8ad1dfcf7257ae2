"""Llama 3.2 1B reads a prompt and gives the logits of the next token. The model is gated on Hugging Face."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

model_name = "meta-llama/Llama-3.2-1B"
vocabulary = 128256
batch = 2  # on a CPU: 1
length = 256  # on a CPU: 16


class Model(nn.Module):
    def __init__(self, model_name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(model_name).float()

    def forward(self, token_ids):
        states = self.model.model(token_ids, use_cache=False).last_hidden_state
        return self.model.lm_head(states[:, -1])


def get_inputs():
    positions = length  # jittered
    return [torch.randint(vocabulary, (batch, positions))]


def get_init_inputs():
    return [model_name]
