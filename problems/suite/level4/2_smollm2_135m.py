"""SmolLM2 135M, an open model of Llama's design, reads a prompt and gives the logits of the next token."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

model_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
vocabulary = 49152
batch = 4  # on a CPU: 1
length = 512  # on a CPU: 16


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
