"""How often ELEANOR's local search finds the global optimum, on cases small enough to enumerate.

python -m benchmarks.eleanor_oracle [--cases 300]
"""

import argparse

import numpy as np

from tests.linear.oracle import (
    ACTIONS,
    EPISODES,
    FORMS,
    HORIZON,
    STATES,
    TOLERANCE,
    draw_case,
    fit,
    oracle,
    search,
    start_values,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=300, help="for each form of features")
    count = parser.parse_args().cases
    print(f"S = {STATES}, A = {ACTIONS}, H = {HORIZON}, {EPISODES} episodes, {count} cases a row")
    print(f"{'features':14}{'starts':>6}{'exact':>8}{'mean shortfall':>16}{'worst':>8}")
    for form in FORMS:
        cases = [draw_case(seed, form) for seed in range(count)]
        models = [fit(case.features, ACTIONS, case.history, 1.0, False) for case in cases]
        best = np.array([oracle(m, c.radius).value for m, c in zip(models, cases, strict=True)])
        for starts in (1, 4, 16, 64, 256):
            missed = best - start_values(search(cases, starts=starts))
            exact, share = np.mean(abs(missed) <= TOLERANCE), np.maximum(missed / best, 0)
            print(f"{form:14}{starts:6}{exact:8.1%}{share.mean():16.3%}{share.max():8.2%}")


if __name__ == "__main__":
    main()
