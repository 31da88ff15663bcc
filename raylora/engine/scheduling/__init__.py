"""Which tokens each step computes: queues, running rows, KV blocks and adapter slots."""
