"""Real training frameworks: every node is verified, and the run ends where it would have."""

import importlib.util
import subprocess
import sys

import pytest

LORA = """
import peft, torch, transformers as hf

hf.set_seed(0)
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
base = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, **sizes))
base.gradient_checkpointing_enable()
model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (8, 6))]
batches = dict(max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2)
options = hf.TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", **batches)
hf.Trainer(model, options, train_dataset=data).train()
"""
LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def training_step(self, batch, _):
        return (self.layer(batch) - batch.flip(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.seed_everything(0)
model = Model()
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(max_steps=3, accelerator="cpu", **quiet)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(12, 5, 8), 4, shuffle=True))
"""
FINGERPRINT = (
    "print(hash(tuple(p.double().sum().item() for p in [*model.parameters(), torch.rand(1)])))"
)


@pytest.mark.parametrize(
    ("package", "source"), [("peft", LORA), ("lightning", LIGHTNING)], ids=["lora", "lightning"]
)
def test_a_trainer_is_verified_and_unchanged(package, source, run_trace, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    run = run_trace(source + FINGERPRINT, "--steps", "all")
    assert (run.status, run.findings, run.summary["reasons"]) == (0, [], [])
    plain = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert run.stdout.split()[-1] == plain.split()[-1]
