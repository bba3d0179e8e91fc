"""The parts of a running step that the captured and the eager way rest on."""
