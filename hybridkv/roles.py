"""The two roles of an engine, and the names of the engines that have each."""

ENGINE_ROLES = ("prefill", "decode")


def engine_names(role: str, count: int) -> list[str]:
    return [f"{role}-{number}" if number > 1 else role for number in range(1, count + 1)]


def role_of(name: str) -> str:
    return name.partition("-")[0]
