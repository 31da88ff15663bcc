"""All that needs Ray: `infer`, its actors and their faults, a local Ray, and the plugin."""
