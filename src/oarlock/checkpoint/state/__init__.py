"""This package converts between the user's nested, live state and a checkpoint's flat entries."""
