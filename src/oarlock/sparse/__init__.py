"""Tables with a row for any id, in this process or on parameter servers."""
