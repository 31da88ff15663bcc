# An Anyscale compute config. The head takes no work: it runs the driver and the PEFT reference.
head_node:
  instance_type: m5.2xlarge
  resources:
    CPU: 0
worker_nodes:
  - instance_type: m5.2xlarge
    min_nodes: 2
    max_nodes: 2
