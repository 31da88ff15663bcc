"""Sweeps on a real Ray, over the folders that TRL's SFTTrainer saves."""

import json

import pytest
import ray
import trl
from datasets import Dataset
from peft import LoraConfig

import raylora
from raylora.cli.main import main
from tests.support.in_process import write_jsonl
from tests.support.ray_cluster import ray_session  # noqa: F401
from tests.support.stage_jobs import ADAPTERS, job_for
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("ray_session")
PAIRS = [(f"What is {n} + {n}?", f" It is {2 * n}" + "!" * (n % 4)) for n in range(11)]
USERS = [[{"role": "user", "content": question}] for question, _ in PAIRS]
ANSWERS = [[{"role": "assistant", "content": answer}] for _, answer in PAIRS]
# Each kind of data set, the trainer's evaluation batch, and the flags that those call for.
KINDS = {
    "text": ([{"prompt": q, "completion": a} for q, a in PAIRS], 16, []),
    "conversational": (
        [{"prompt": q, "completion": a} for q, a in zip(USERS, ANSWERS, strict=True)],
        4,
        ["--eval-batch-size", "4"],
    ),
    "whole chats": (
        [{"messages": q + a} for q, a in zip(USERS, ANSWERS, strict=True)],
        16,
        ["--score-prompt"],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_loss_is_the_trainers_own_eval_loss(kind, tmp_path, capsys):
    (rows, batch_size, flags), base, run = KINDS[kind], tiny_model("llama"), tmp_path / "run"
    config = trl.SFTConfig(
        str(run),
        **{"max_steps": 6, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"},
        **{"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "eval_on_start": True},
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
        learning_rate=2e-2,
        per_device_eval_batch_size=batch_size,
    )
    data, lora = Dataset.from_list(rows), LoraConfig(target_modules="all-linear")
    trainer = trl.SFTTrainer(base, config, train_dataset=data, eval_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()
    logged = {
        log["step"]: log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log
    }
    input = write_jsonl(tmp_path / "eval.jsonl", rows)
    capsys.readouterr()

    words = [input, str(tmp_path / "out"), "--model", base, "--adapters", str(run), "--json"]
    assert main(["sweep", *words, *flags]) == 0

    result = json.loads(capsys.readouterr().out)
    expected = {f"checkpoint-{step}" if step else None: loss for step, loss in logged.items()}
    losses = {each["name"]: each["loss"] for each in result["adapters"]}
    assert losses == pytest.approx(expected | {"run": logged[6]}, abs=1e-4)
    assert {each["name"] for each in result["adapters"] if each["tied_with_best"]} == {
        "checkpoint-6",
        "run",
    }
    assert all(each["beats_base"] for each in result["adapters"][:-1])


def test_the_function_gives_each_row_under_each_adapter_and_the_base():
    job = job_for("generate")
    rows = [{"id": n, "prompt": f"row {n}"} for n in range(5)]
    ds = ray.data.from_items(rows, override_num_blocks=2).map(lambda row: row)
    arguments = job.arguments()
    adapters = arguments.pop("dynamic_lora_loading_path")

    results = raylora.sweep(ds, adapters=adapters, batch_size=4, **arguments).take_all()

    pairs = [(row["model"], row["id"]) for row in results]
    assert len(pairs) == 20 and set(pairs) == {
        (name, n) for name in (None, *ADAPTERS) for n in range(5)
    }
    for row in results:
        job.assert_exact(row, row["model"])


def test_the_functions_columns_pick_its_task_and_a_broken_adapter_fails_alone():
    job = job_for("generate")
    ds = ray.data.from_items([{"messages": USERS[0] + ANSWERS[0]}])

    swept = raylora.sweep(ds, job.model, [job.root / "alice", job.root / "absent"])

    rows = {row["model"]: row for row in swept.take_all()}
    assert "AdapterError" in rows["absent"]["__inference_error__"]
    assert abs(rows["alice"]["completion_logprob"] - rows[None]["completion_logprob"]) > 0.01
    with pytest.raises(raylora.ConfigError, match="drop or rename its 'model' column"):
        raylora.sweep(ray.data.from_items(job.rows(1)), job.model, job.root)
