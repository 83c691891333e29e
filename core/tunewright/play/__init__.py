"""Tasks, rewards and sandboxes, and the loop that plays and grades episodes."""
