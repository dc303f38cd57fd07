def compute_score(solution_str, **_):
    """Any reward will do that differs between two answers."""
    return sum(map(ord, solution_str)) % 10 / 10
