"""Showing text that others have chosen, such as a model's name or a job's command."""


def printable(text: str) -> str:
    """With escapes for a terminal's control codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
