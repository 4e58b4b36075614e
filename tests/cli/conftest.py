from commands import cli  # noqa: F401
