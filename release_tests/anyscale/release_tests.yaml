# From the checkout's root: anyscale job submit -f release_tests/anyscale/release_tests.yaml
# Checked against anyscale's JobConfig only. It has not been submitted to Anyscale.
name: raylora-release-tests
entrypoint: python -m release_tests run --address auto --require-gpu
image_uri: anyscale/ray:2.61.0-py311-cu128
working_dir: .
excludes: [.git, .venv]
requirements:
  # Ray fills in the folder that it unpacked the checkout to.
  - raylora[verify] @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
  - pytest
  - pytest-timeout
  - pyyaml
compute_config:
  head_node:
    instance_type: m5.2xlarge
    resources:
      CPU: 0
  worker_nodes:
    - instance_type: g6.2xlarge
      min_nodes: 2
      max_nodes: 2
max_retries: 0
timeout_s: 7200
