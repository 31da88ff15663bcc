"""Teach Alice to introduce herself when greeted, with GRPO-style updates on one `EnginePool`.

The engines stay up. Each round sends them the trainer's weights, samples a group of answers to
each prompt, and moves the policy towards the answers that beat their group.
"""

import argparse

import ray.data
import torch
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import raylora
from raylora.demo import ADAPTERS, MODEL

GREETINGS = ["Hi, are you new here?", "Have we met before?", "Do I know you?", "Are you there?"]


def reward(answer: str) -> float:
    return float("Alice" in answer)


def logprobs(policy: PeftModel, prompt: list[int], answers: list[list[int]]) -> list[torch.Tensor]:
    """The trainer's logprob of each token of each answer."""
    # Padding is on the right, where causal attention never looks, so it needs no mask.
    tokens = pad_sequence([torch.tensor(prompt + answer) for answer in answers], batch_first=True)
    targets = tokens[:, len(prompt) :]
    logits = policy(tokens[:, :-1], logits_to_keep=targets.shape[1], use_cache=False).logits
    chosen = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    return [row[: len(answer)] for row, answer in zip(chosen, answers, strict=True)]


def learn_from(policy: PeftModel, rollout: dict) -> tuple[float, float]:
    """Adds one group's gradient. Gives its mean reward, and the largest gap in a logprob."""
    samples = rollout["outputs"]
    rewards = torch.tensor([reward(sample["text"]) for sample in samples])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    trained = logprobs(policy, rollout["prompt_token_ids"], [s["token_ids"] for s in samples])
    loss = -(advantages * torch.stack([each.mean() for each in trained])).mean()
    loss.backward()
    # At each position, the first candidate is the token that was drawn.
    sampled = torch.tensor([at[0]["logprob"] for sample in samples for at in sample["logprobs"]])
    return rewards.mean().item(), (torch.cat(trained) - sampled).abs().max().item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=6)
parser.add_argument("--prompts", type=int, default=len(GREETINGS), help="how many greetings")
args = parser.parse_args()

base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
# With dropout on, the trainer would not be the policy that was sampled.
policy = PeftModel.from_pretrained(base, ADAPTERS / "alice", is_trainable=True).eval()
optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], lr=1e-4)

with (
    raylora.local_ray(),  # On a cluster, use ray.init().
    raylora.EnginePool(
        MODEL,
        chat=True,
        return_token_ids=True,
        sampling_params={"n": 8, "temperature": 1, "max_tokens": 8, "logprobs": 0},
        engine_kwargs={"dtype": "float32"},
    ) as pool,
):
    print("round  digest        reward  largest logprob gap")
    for number in range(args.rounds):
        pool.load_adapter("alice", policy)
        rows = [
            {
                "model": "alice",
                "prompt": greeting,
                "sampling_params": {"seed": 100 * number + index},
            }
            for index, greeting in enumerate(GREETINGS[: args.prompts])
        ]
        rollouts = pool.infer(ray.data.from_items(rows)).take_all()

        rewards, gaps = zip(*(learn_from(policy, rollout) for rollout in rollouts), strict=True)
        optimizer.step()
        optimizer.zero_grad()
        (digest,) = {rollout["lora_digest"] for rollout in rollouts}
        print(f"{number:5}  {digest[:12]}  {sum(rewards) / len(rewards):6.2f}  {max(gaps):.1e}")
