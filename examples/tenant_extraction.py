"""Extract JSON from many tenants' messages in one job, each with its own adapter and schema."""

import json
from pathlib import Path

import ray.data

import raylora
from raylora import local_ray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).resolve().parent / "adapters" / "tenants"
FIELDS = {
    "shop": {"customer": "string", "item": "string", "count": "integer"},
    "clinic": {"patient": "string", "day": "string", "reason": "string"},
}
INBOX = [
    ("shop", "Please ship 12 lamps to Priya."),
    ("clinic", "Marco has a migraine and can come on Saturday."),
    ("shop", "Hi, Kenji here. Could I get 3 kettles?"),
    ("garage", "Dana's van needs new brakes."),  # This tenant has no adapter.
    ("clinic", "Book Elena for Friday, she has a toothache."),
]


def schema(fields: dict[str, str]) -> dict:
    return {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in fields.items()},
        "required": list(fields),
        "additionalProperties": False,
    }


rows = [
    {
        "id": index,
        "model": tenant,
        "prompt": f"{message}\nJSON:\n",
        # As JSON text, because Arrow would merge the tenants' schemas into one struct type.
        "sampling_params": json.dumps(
            {"structured_outputs": {"json": schema(FIELDS.get(tenant, {}))}}
        ),
    }
    for index, (tenant, message) in enumerate(INBOX)
]

with local_ray():  # On a cluster, use ray.init() and keep the adapters in shared storage.
    results = raylora.infer(
        ray.data.from_items(rows, override_num_blocks=1),
        MODEL,
        dynamic_lora_loading_path=str(ADAPTERS),
        sampling_params={"temperature": 0, "max_tokens": 48},
        should_continue_on_error=True,  # One tenant's bad row does not fail the others'.
    ).take_all()

for row in sorted(results, key=lambda row: row["id"]):
    tenant, message = INBOX[row["id"]]
    print(f"{tenant}: {message}")
    print(f"    {row['__inference_error__'] or json.dumps(json.loads(row['generated_text']))}")
