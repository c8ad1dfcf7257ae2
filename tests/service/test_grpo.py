"""Opt-in: it runs where TRL is installed."""

import pytest

from kernelsweep.rewards import KernelReward
from tests.service.kernels import ONLY_TORCH, PROBLEM, QUICK, RIGHT


def test_grpo_takes_two_steps_on_our_reward(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    trl = pytest.importorskip("trl")
    import datasets
    import tokenizers
    import torch
    import transformers

    # Each of the model's words is a whole answer, so that a random model writes real kernels.
    words = ["<pad>", "<end>", "write", *(f"```python\n{code}```" for code in (RIGHT, ONLY_TORCH))]
    vocabulary = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="<pad>", eos_token="<end>"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=len(words), bos_token_id=0, eos_token_id=1, pad_token_id=0, **sizes
        )
    )
    before = model.lm_head.weight.detach().clone()
    config = trl.GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=2,
        num_generations=16,
        per_device_train_batch_size=16,
        max_completion_length=1,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.GRPOTrainer(
        model=model,
        args=config,
        processing_class=tokenizer,
        reward_funcs=KernelReward(**QUICK),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["write"] * 2, "problem": [PROBLEM] * 2}),
    )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    assert len(steps) == 2
    assert all(step["rewards/kernelsweep/mean"] > 0 and step["reward_std"] > 0 for step in steps)
    assert not torch.equal(model.lm_head.weight, before)
