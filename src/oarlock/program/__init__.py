"""The one graph form, `Program`, and capturing a training step into it."""
