"""The real trainers, on the head and the first layer of a pretrained model."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from compiling import launches
from heads import assert_ran_the_head
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.thorough
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tune.py"))


@pytest.fixture
def model():
    whole = AutoModelForCausalLM.from_pretrained(EXAMPLE["MODEL"], dtype=torch.float32)
    del whole.model.layers[1:]
    return whole


@pytest.mark.long
def test_transformers_trainer_follows_the_cpu(model):
    before = launches()
    found = EXAMPLE["curves"](model, 2)
    assert (launches() - before)["logit_gradients<float>"]
    assert found["npu"] == pytest.approx(found["CPU"], rel=1e-4)
    assert found["fused"] == pytest.approx(found["CPU"], rel=1e-4)


def test_trls_trainer_with_lora_follows_the_cpu(model, tmp_path, monkeypatch):
    import datasets
    import peft
    import trl

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def history(on_cpu):
        torch.manual_seed(0)
        options = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "save_strategy": "no"}
        trainer = trl.SFTTrainer(
            peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM")),
            trl.SFTConfig(
                tmp_path, per_device_train_batch_size=2, use_cpu=on_cpu, bf16=False, **options
            ),
            train_dataset=datasets.Dataset.from_dict({"text": EXAMPLE["TEXTS"]}),
            processing_class=AutoTokenizer.from_pretrained(EXAMPLE["MODEL"]),
        )
        trainer.train()
        names = "loss", "grad_norm", "entropy", "mean_token_accuracy"
        return [entry[name] for entry in trainer.state.log_history[:2] for name in names]

    wanted, before = history(on_cpu=True), launches()
    assert history(on_cpu=False) == pytest.approx(wanted, rel=1e-3)
    assert_ran_the_head(launches() - before)
