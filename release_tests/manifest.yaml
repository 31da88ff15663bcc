# In the shape of Ray's release/release_tests.yaml. A variation overrides its entry's keys, and a
# smoke run applies `smoke_test` and adds --smoke-test to the script.
# The `any` variations take GPUs if the cluster has them; the `gpu` ones fail without.

- name: adapter_effects
  group: lora-batch
  team: raylora
  frequency: nightly
  working_dir: .
  cluster:
    cluster_compute: release_tests/compute/two_cpu_nodes.yaml
  run:
    timeout: 3600
    script: python -m pytest -v release_tests/test_effects.py
  smoke_test:
    frequency: multi
    run:
      timeout: 900
  variations:
    - __suffix__: any
    - __suffix__: gpu
      cluster:
        cluster_compute: release_tests/compute/two_gpu_nodes.yaml
      run:
        script: python -m pytest -v release_tests/test_effects.py --require-gpu

- name: two_node_throughput
  group: lora-batch
  team: raylora
  frequency: nightly
  working_dir: .
  cluster:
    cluster_compute: release_tests/compute/two_cpu_nodes.yaml
  run:
    timeout: 1800
    script: python -m pytest -v release_tests/test_throughput.py
  smoke_test:
    frequency: multi
    run:
      timeout: 600
  variations:
    - __suffix__: any
    - __suffix__: gpu
      cluster:
        cluster_compute: release_tests/compute/two_gpu_nodes.yaml
      run:
        script: python -m pytest -v release_tests/test_throughput.py --require-gpu
