"""Expressions mean what they do in Python."""

import random

from family_files import FamilyTest, with_entries

CONFIG = {"seven": 7, "sizes": [3, 0, -5], "pattern": "M-*E", "part": {"depth": 2, "1": 9}, "on": True}


def number(rng, depth):
    """A random expression. It has brackets only now and then, so that precedence matters."""
    if depth == 0:
        return rng.choice(["seven", "on", "len(sizes)", f"sizes[{rng.randint(-3, 2)}]", str(rng.randint(0, 9))])
    a, b, c = (number(rng, rng.randrange(depth)) for _ in range(3))
    return rng.choice(
        [
            f"{a} {rng.choice('+-*')} {b}",
            f"{a} {rng.choice(['//', '%'])} {rng.randint(1, 5)}",
            f"-{a}",
            f"({a} {rng.choice(['==', '!=', '<', '<=', '>', '>='])} {b})",
            f"({a} {rng.choice(['in', 'not in'])} sizes + [{b}])",
            f"(not {a} {rng.choice(['and', 'or'])} {b} {rng.choice(['and', 'or'])} {c})",
            f"({a} if {b} else {c} if {a} else {b})",
            f"{rng.choice(['min', 'max'])}({a}, {b}, {c})",
        ]
    )


def check(expression, wanted):
    return {"require": f"({expression}) == {wanted}", "else": f"it is {{{expression}}}, and not {wanted}"}


class ExpressionTest(FamilyTest):
    def test_random_ones_have_pythons_values(self):
        rng = random.Random(1)
        expressions = [number(rng, 3) for _ in range(1000)]
        self.plan(with_entries(*(check(text, int(eval(text, dict(CONFIG)))) for text in expressions)), **CONFIG)

    def test_a_check_that_fails_shows_its_text(self):
        self.assertIn("config.json: it is -4, and not -3", self.refusal(with_entries(check("-7 // 2", -3))))

    def test_what_python_lacks_or_spells_otherwise(self):
        values = {
            "first(absent, 0, 3)": 0,
            "absent == null": 1,
            "count(sizes, 0) + count(pattern, 'M')": 2,
            "'{pattern[-1]}{seven + 1}' + '!' == 'E8!'": 1,
            "'*E' in pattern": 1,
            "part.depth + config.part['{2 - 1}']": 11,
            "first(part['2'], part.width, 4)": 4,
        }
        conditions = [{"require": name, "else": name} for name in ("part", "sizes", "not []", "not absent")]
        self.plan(with_entries(*(check(*pair) for pair in values.items()), *conditions), **CONFIG)

    def test_a_name_is_the_innermost_and_is_worked_out_where_it_is_used(self):
        inner = {"let": {"base": "base + 10"}, "use": [check("twice", 22)]}
        counted = {"for": "base", "count": 3, "use": [{"require": "twice == base + base", "else": "{twice}"}]}
        nested = {"config": "part", "use": [check("depth", 2), check("seven == null", 1)]}
        let = {"base": 1, "twice": "2 * base", "on": "not on"}
        self.plan(with_entries(check("twice", 2), inner, counted, nested, check("on", 0), let=let), **CONFIG)

    def test_a_later_round_is_checked_too(self):
        group = {"for": "step", "count": 3, "use": [{"require": "step < 2", "else": "round {step}"}]}
        self.assertIn("round 2", self.refusal(with_entries(group)))
