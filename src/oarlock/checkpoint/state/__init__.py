"""Between the nested, live state that a user passes and a checkpoint's flat entries."""
