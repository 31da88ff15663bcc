"""Images in prompts: finding, reading and decoding them, and making a tower's inputs."""
