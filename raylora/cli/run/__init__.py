"""Run a file of prompts, each with the adapter that its `model` column names.

Results are committed as the job goes. If it is stopped, run the same command again to finish it.

  raylora run prompts.csv out.jsonl --model org/base --adapters ./adapters --max-tokens 128
  raylora run sheet.xlsx out.xlsx --model org/base --default-adapter ./ours --chat
  raylora run photos/ out.csv --model org/vision --prompt-template "What is the total?"
"""

import argparse
import os

from raylora.cli.input_options import (
    add_input_arguments,
    add_model_arguments,
    named_values,
)
from raylora.cli.job_options import add_files, add_job_arguments, connector, read_job
from raylora.tasks import TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(
        parser,
        "a Parquet, JSON(L), CSV, TSV, Excel or OpenAI Batch file, or a folder of those or of "
        "pictures; a path or URI",
    )
    add_model_arguments(parser)
    parser.add_argument("--require-adapter", action="store_true", help="fail rows that name none")
    parser.add_argument("--task", choices=TASKS, help="default: generate, or an OpenAI batch's own")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    add_input_arguments(parser)
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from raylora.cli.display import Display
    from raylora.cli.run.summary import print_summary
    from raylora.jobs.job import run_job
    from raylora.storage.uris import absolute, is_uri

    modules = named_values("--lora-module", args.lora_module)
    root = args.adapters
    if root and not is_uri(root):
        root = os.path.abspath(os.path.expanduser(root))
    adapters = {
        "dynamic_lora_loading_path": root,
        "lora_modules": {name: absolute(at) for name, at in modules.items()} or None,
        "require_adapter": args.require_adapter,
    }
    job = read_job(args, adapters)
    with Display() as display:
        outcome = run_job(job, connector(args), display)
    print_summary(outcome, as_json=args.json)
    return 1 if outcome.whole_job.failed_rows else 0
