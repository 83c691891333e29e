"""Tasks, rewards and sandboxes."""
