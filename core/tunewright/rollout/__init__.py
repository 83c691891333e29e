"""The stages that write a model's episodes to a file, and that have a judge score them."""
