"""Read the due date from pictures of invoices, with a small adapter and with its base."""

import argparse
import io
import random
from datetime import date, timedelta
from pathlib import Path

import ray.data
from PIL import Image, ImageDraw, ImageFont

import raylora
from raylora import local_ray

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ADAPTERS = Path(__file__).resolve().parent / "adapters" / "forms"
QUESTION = "What is the due date? Answer as YYYY-MM-DD."
# By default the model cuts a picture into 17 tiles. These forms are legible in one.
ONE_TILE = {"size": {"longest_edge": 512}}
CUSTOMERS = ["Priya Nair", "Marco Rossi", "Kenji Mori", "Elena Petrova", "Dana Cole", "Omar Said"]


def draw_form(seed: int) -> tuple[Image.Image, str]:
    """An invoice, and its due date. The adapter was trained on the seeds from 1,000 up."""
    rng = random.Random(seed)
    issued = date(2019, 1, 1) + timedelta(rng.randrange(3000))
    due = issued + timedelta(rng.randint(10, 90))
    style = rng.choice(["%d %b %Y", "%B %d, %Y", "%d/%m/%Y"])
    fields = [
        ("Number", str(rng.randint(10000, 99999))),
        ("Customer", rng.choice(CUSTOMERS)),
        ("Issued", issued.strftime(style)),
        (rng.choice(["Due", "Due date", "Pay by"]), due.strftime(style)),
        ("Total", f"${rng.uniform(20, 9000):,.2f}"),
    ]
    rng.shuffle(fields)
    form = Image.new("RGB", (512, 512), tuple(rng.randint(235, 255) for _ in range(3)))
    pen, font = ImageDraw.Draw(form), ImageFont.load_default(rng.randint(22, 26))
    left, top = rng.randint(16, 40), rng.randint(100, 140)
    pen.text((left, top - 80), "INVOICE", "navy", ImageFont.load_default(40))
    for line, (label, value) in enumerate(fields):
        y = top + 68 * line
        pen.text((left, y + 10), f"{label}:", "black", font)
        pen.rectangle((left + 150, y, left + 450, y + 48), outline="grey")
        pen.text((left + 162, y + 10), value, "black", font)
    return form, due.isoformat()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", type=int, default=8, help="default: 8")
    count = parser.parse_args().forms

    rows = []
    for seed in range(count):
        form, due = draw_form(seed)
        form.save(file := io.BytesIO(), "PNG")
        row = {"id": seed, "due": due, "prompt": QUESTION, "images": [file.getvalue()]}
        rows += [row | {"model": MODEL}, row | {"model": "invoices"}]

    with local_ray():  # On a cluster, use ray.init() and keep the adapters in shared storage.
        results = raylora.infer(
            ray.data.from_items(rows, override_num_blocks=1),
            MODEL,
            dynamic_lora_loading_path=str(ADAPTERS),
            sampling_params={"temperature": 0, "max_tokens": 24, "logprobs": 0},
            # For every row. Without it, only the adapter's own settings would say so.
            engine_kwargs={"mm_processor_kwargs": ONE_TILE},
        ).take_all()

    truth = {row["id"]: row["due"] for row in results}
    # The base likes to end with a full stop, which is not held against it.
    read = {(row["id"], row["model"]): row["generated_text"].strip(" .\n") for row in results}
    adapted = [row for row in results if row["model"] == "invoices"]
    logprob = {row["id"]: sum(step[0]["logprob"] for step in row["logprobs"]) for row in adapted}
    print(f"{'due':<12}{'adapter':<12}{'its logprob':<13}base")
    for seed in range(count):
        answer = read[seed, "invoices"]
        print(f"{truth[seed]:<12}{answer:<12}{logprob[seed]:<13.5f}{read[seed, MODEL]!r}")
    for name, model in (("base", MODEL), ("adapter", "invoices")):
        right = sum(read[seed, model] == truth[seed] for seed in range(count))
        print(f"{name}: {right} of {count} exact")


if __name__ == "__main__":
    main()
