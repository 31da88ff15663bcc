# `raylora run` as an Anyscale job. Put in your own locations and model, then, from the checkout's
# root: anyscale job submit -f examples/anyscale_job.yaml
# Checked against anyscale's JobConfig only. It has not been submitted to Anyscale.
name: raylora-run
entrypoint: >-
  python -m raylora run s3://YOUR-BUCKET/prompts s3://YOUR-BUCKET/results
  --model HuggingFaceTB/SmolLM2-135M-Instruct --adapters s3://YOUR-BUCKET/adapters
  --max-tokens 128 --temperature 0 --address auto
image_uri: anyscale/ray:2.61.0-py311-cu128
working_dir: .
excludes: [.git, .venv]
requirements:
  # Ray fills in the folder that it unpacked the checkout to.
  - raylora @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
compute_config:
  head_node:
    instance_type: m5.2xlarge
    resources:
      CPU: 0
  worker_nodes:
    - instance_type: g6.2xlarge
      min_nodes: 4
      max_nodes: 4
# A retry resumes from the results that were committed.
max_retries: 2
